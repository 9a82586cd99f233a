"""Feedback control that keeps the expected costs below their limits.

Each mechanism is a frozen dataclass of constants, whose methods are pure functions of arrays with one entry
per limit. They do not branch on values, and take `xp`, which is `numpy` or `jax.numpy`.

    cost_estimator   filtered cost Ĵ and surrogate bias m, which give the subproblem's offset c
    tightening       the target d̃ below the limit d
    recovery         how much of a violation one step must remove
    step_size        bounds the step size while steps raise a cost unpredictably
    controller       CPO's composition of these four
    cost_shaping     the CPO paper's cost shaping, which is applied to a batch before the update
"""
