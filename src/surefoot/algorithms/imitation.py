"""DAgger (dataset aggregation), which initializes a network from the user's `start_policy`.

Ross, Gordon and Bagnell (2011), "A Reduction of Imitation Learning and Structured Prediction to No-Regret
Online Learning". The expert acts in the first iteration and the student in the later ones (β₁ = 1, βᵢ = 0).
The expert labels every visited observation, and the student is refitted to all labels after each iteration.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Shaped

from surefoot.data.rollout_runner import RolloutRunner
from surefoot.envs.base import ObservationBatch
from surefoot.optimization.minibatch_sgd import Regression
from surefoot.policies.distributions import Categorical
from surefoot.policies.neural import Actor, Memory
from surefoot.policies.normalization import NormalizerParameters, ObservationMoments
from surefoot.policies.parameters import PolicyParameters
from surefoot.policies.protocol import PolicyOutput, StatefulPolicy

ITERATION_COUNT = 3
GRADIENT_STEPS_PER_ITERATION = 1000
#: The standard deviation that the student keeps in encoded continuous actions, so that training can explore.
TARGET_ACTION_STD = 0.1
#: The weight of the squared error of the log standard deviation, relative to that of the mean.
LOG_STD_LOSS_WEIGHT = 0.1
#: The probability that the student spreads over all valid discrete actions, so that training can explore.
LABEL_SMOOTHING = 0.02
#: The dataset is subsampled to at most this many rows to estimate the observation normalizer.
MAX_NORMALIZER_SAMPLES = 8192


class Demonstrations(NamedTuple):
    """The student's inputs and the masks, labelled with the expert's encoded actions."""

    obs: Shaped[np.ndarray, "N D"]
    masks: Bool[np.ndarray, "N C"] | None
    actions: Shaped[np.ndarray, "N A"]


class DaggerPolicy[State](StatefulPolicy[tuple[State, Memory]]):
    """Appends the action of `expert` at every step to `dataset`.

    `student` acts if `step` receives parameters, and `expert` otherwise. The state is the expert's, and the
    student's history. A recurrent student's hidden state stays 0, so the fit ignores it.
    """

    def __init__(self, expert: StatefulPolicy[State], student: Actor) -> None:
        self._expert, self._student, self.needs_raw_obs = expert, student, expert.needs_raw_obs
        self.dataset: list[Demonstrations] = []

    def initial_state(self, env_count: int) -> tuple[State, Memory]:
        return self._expert.initial_state(env_count), self._student.initial_state(env_count)

    def step(
        self,
        parameters: PolicyParameters | None,
        state: tuple[State, Memory],
        observations: ObservationBatch,
        rng: np.random.Generator,
    ) -> tuple[PolicyOutput, tuple[State, Memory]]:
        (expert_state, memory), layout = state, self._student.memory_layout
        output, expert_state = self._expert.step(
            self._expert.initial_parameters, expert_state, observations, rng
        )
        executed = labels = self._student.actions.encode(output.actions)
        inputs = layout.compute_inputs(observations.obs, memory) if layout else observations.obs
        self.dataset.append(Demonstrations(inputs, observations.masks, labels))
        if parameters is not None:
            output, _ = self._student.step(parameters, memory, observations, rng)
            assert output.encoded_actions is not None
            executed = output.encoded_actions
        return output, (expert_state, layout and layout.advance(memory, observations.obs, executed))

    def reset_state(self, state: tuple[State, Memory], indices: Sequence[int]) -> tuple[State, Memory]:
        return self._expert.reset_state(state[0], indices), self._student.reset_state(state[1], indices)

    def supports_interleaving(self) -> bool:
        return self._expert.supports_interleaving()


def run_dagger(
    policy: DaggerPolicy, runner: RolloutRunner, actor: Actor, steps: int, rng: np.random.Generator
) -> PolicyParameters:
    """Fit `actor` to the expert of `policy`.

    Args:
        policy: The policy that `runner` runs.
        runner: Collects the rollouts.
        actor: The student of `policy`.
        steps: The target number of environment steps over all iterations. An iteration is extended, up to
            `steps`, to cover the longest known episode in each environment.
        rng: Draws the environment seeds, the action noise and the minibatches.

    Returns:
        The student's parameters after the last iteration.
    """
    regression = Regression(functools.partial(compute_imitation_loss, actor), rng)
    weights, parameters = actor.initial_parameters.weights, None
    runner.restart(rng)
    for _ in range(ITERATION_COUNT):
        step_count = 0
        while step_count < max(
            steps / ITERATION_COUNT, min(runner.max_observed_length * runner.collector.env_count, steps)
        ):
            step_count += runner.collect(parameters, rng).steps
        dataset = jax.tree.map(lambda *batches: np.concatenate(batches), *policy.dataset)
        stride = 1 + len(dataset.obs) // MAX_NORMALIZER_SAMPLES
        moments = ObservationMoments.empty(actor.observations).update(dataset.obs[::stride])
        normalizer = moments.to_normalizer(actor.observations)
        weights = regression.fit(weights, normalizer, tuple(dataset), GRADIENT_STEPS_PER_ITERATION)
        parameters = PolicyParameters(weights, normalizer)
    assert parameters is not None
    return parameters


def compute_imitation_loss(
    actor: Actor,
    weights: Float[Array, " P"],
    normalizer: NormalizerParameters,
    obs: Shaped[Array, "N D"],
    masks: Bool[Array, "N C"] | None,
    actions: Shaped[Array, "N A"],
) -> Float[Array, ""]:
    """Return the behaviour cloning loss of `actor` for the expert's encoded `actions`.

    Continuous: mean((μ − a)² + LOG_STD_LOSS_WEIGHT·(log σ − log TARGET_ACTION_STD)²).
    Discrete: the cross-entropy, with label smoothing over the valid actions.
    A space with both has the sum.
    """
    distributions = actor.bind(PolicyParameters(weights, normalizer))(obs, masks)
    size, counts, loss = actor.actions.continuous_size, actor.actions.discrete_category_counts, jnp.zeros(())
    mean, log_std, log_probabilities = jnp.split(distributions, [size, 2 * size], axis=-1)
    if size:
        log_std_error = log_std - np.log(TARGET_ACTION_STD)
        loss += ((mean - actions[:, :size]) ** 2 + LOG_STD_LOSS_WEIGHT * log_std_error**2).mean()
    if counts:
        is_valid = jnp.ones(log_probabilities.shape, bool) if masks is None else masks[:, size:]
        uniform_term = (
            jnp.where(is_valid, log_probabilities, 0).sum(axis=1) / is_valid.sum(axis=1) * len(counts)
        )
        expert_term = Categorical(counts).log_probability(log_probabilities, actions[:, size:])
        loss -= ((1 - LABEL_SMOOTHING) * expert_term + LABEL_SMOOTHING * uniform_term).mean()
    return loss
