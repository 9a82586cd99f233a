"""Branches and loops for solvers that run on NumPy arrays and are also traced by JAX.

With `xp` as `numpy` they are plain Python, and JAX is not imported.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from surefoot.core.trajectory import Array


def select_tree[Tree](xp: ModuleType, condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    """Return one of two pytrees of equal structure, by a scalar `condition`."""
    if xp is np:
        return if_true if condition else if_false
    import jax

    return jax.tree.map(functools.partial(xp.where, condition), if_true, if_false)


def select_case[Tree](
    xp: ModuleType, cases: Sequence[tuple[Array, Tree]], compute_default: Callable[[], Tree]
) -> Tree:
    """Return the value of the first case whose condition holds. Only if none does, call `compute_default`."""
    if xp is np:
        for condition, value in cases:
            if condition:
                return value
        return compute_default()
    import jax

    is_selected, selected = cases[-1]
    for condition, value in reversed(cases[:-1]):
        is_selected, selected = is_selected | condition, select_tree(xp, condition, value, selected)
    return jax.lax.cond(is_selected, lambda: selected, compute_default)


def run_while_loop[State](
    xp: ModuleType, should_continue: Callable[[State], Array], advance: Callable[[State], State], state: State
) -> State:
    """Replace `state` by `advance(state)` while `should_continue(state)`, as `jax.lax.while_loop` does."""
    if xp is np:
        while should_continue(state):
            state = advance(state)
        return state
    import jax

    return jax.lax.while_loop(should_continue, advance, state)
