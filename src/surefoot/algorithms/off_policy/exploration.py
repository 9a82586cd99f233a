"""The lower bound on the policy's entropy. It falls over the run, so the final policy has little noise.

Shapes: S states, C mask entries, O distribution parameters and Z noise values.
"""

import jax
import numpy as np
from jaxtyping import Bool, Float

from surefoot.core.trajectory import Array
from surefoot.inference.arrays import get_namespace
from surefoot.policies.neural import Actor

# At these values of progress the bound has the values below, between which it is interpolated geometrically.
PROGRESS_KNOTS = (0.0, 0.6, 1.0)
MIN_RELATIVE_STD = (0.6, 0.2, 0.01)  # of continuous actions, relative to the untrained policy's
MIN_RELATIVE_ENTROPY = (0.7, 0.15, 0.01)  # of discrete actions, relative to the untrained policy's


def compute_entropy(
    actor: Actor, distributions: Float[Array, "S O"], noise: Float[Array, "S Z"]
) -> Float[Array, ""]:
    """Return the entropy per action element that the bound applies to.

    For discrete actions it is the mean over the states. For continuous ones it is that of the harmonic mean
    of σ, less the mean squared overshoot of the action bounds. With the mean of log σ, a large σ where the
    action has no effect would allow a negligible σ elsewhere. Noise beyond the bounds is clipped, so it
    explores nothing.
    """
    if not actor.actions.is_continuous:
        return actor.distribution.entropy(distributions).mean()
    xp, log_std = get_namespace(distributions), distributions[:, actor.actions.size :]
    overshoot = actor.actions.compute_overshoot(actor.distribution.sample(distributions, noise), xp)
    dispersion = xp.log(xp.exp(log_std.mean() - log_std).mean())
    return actor.distribution.entropy(distributions).mean() - dispersion - (overshoot**2).mean()


def compute_centering_term(actor: Actor, distributions: Float[Array, "S O"]) -> Float[Array, ""] | float:
    """Return 0, with the gradient of −mean(μ²) for continuous actions. It is added to the entropy.

    Where the plant saturates, as an empty battery does, Q is flat and nothing else returns μ to the actions
    that have an effect. Elsewhere it shifts μ by about 2μσ², which vanishes with the noise. Its value is
    left out, since actions at their bounds need no more noise than others.
    """
    if not actor.actions.is_continuous:
        return 0.0
    mean_square = (distributions[:, : actor.actions.size] ** 2).mean()
    return jax.lax.stop_gradient(mean_square) - mean_square


def choose_initial_min_entropy(
    actor: Actor,
    distributions: Float[np.ndarray, "S O"],
    masks: Bool[np.ndarray, "S C"] | None,
    is_trained: bool,
    rng: np.random.Generator,
) -> float:
    """Return the bound at the start of a run, from the first rollout's `distributions`.

    It is a fraction of an untrained policy's noise, and it never adds noise to a trained policy.
    """
    distribution = actor.distribution
    untrained = (
        distribution.compute_parameters(np.zeros_like(distributions), masks) if is_trained else distributions
    )
    bound = _scale_noise(actor, float(distribution.entropy(untrained).mean()), _get_schedule(actor)[0])
    if not is_trained:
        return bound
    noise = distribution.draw_noise(rng, (len(distributions),))
    return min(bound, float(compute_entropy(actor, distributions, noise)))


def get_min_entropy(actor: Actor, initial_bound: float, progress: float) -> float:
    """Return the bound on `compute_entropy` at `progress`."""
    schedule = np.log(_get_schedule(actor))
    return _scale_noise(
        actor, initial_bound, np.exp(np.interp(progress, PROGRESS_KNOTS, schedule) - schedule[0])
    )


def _get_schedule(actor: Actor) -> tuple[float, ...]:
    return MIN_RELATIVE_STD if actor.actions.is_continuous else MIN_RELATIVE_ENTROPY


def _scale_noise(actor: Actor, entropy: float, factor: float) -> float:
    """Return the entropy after multiplying a Gaussian's standard deviation, or a discrete entropy."""
    return float(entropy + np.log(factor) if actor.actions.is_continuous else entropy * factor)
