"""One update: its metrics describe the adopted weights, and a failure changes nothing."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy.stats import norm

import surefoot as sf
from rollout_runners import open_rollout_runner
from surefoot.algorithms.base import (
    AgentSpec,
    EpisodeLengthStatistics,
    StepStatus,
    UpdateInputs,
    label_by_limit,
)
from surefoot.algorithms.on_policy.natural_gradient import NaturalGradient
from surefoot.algorithms.registry import create_agent
from surefoot.core.action_spec import ActionSpec
from surefoot.core.observation_spec import ObservationSpec
from surefoot.inference.policy_file import PolicySpec
from surefoot.policies.memory_settings import RECURRENT_SIZE, add_memory
from surefoot.policies.neural import Actor
from surefoot.policies.normalization import NormalizerParameters, ObservationMoments, compute_features
from surefoot.statistics.estimators import MeanEstimate, estimate_means
from surefoot.statistics.power_analysis import EvaluationPowerModel
from toy_envs import Bandit, Drift, frequencies

SETTINGS = {"hidden_sizes": (8,), "critic_hidden_sizes": (), "twins": False}
LARGE_STEP_CPO = sf.CPO(
    max_kl=3, damping=1e-4, cost_gae_lambda=1, gae_lambda=1, discount=0.9, exploration=0, **SETTINGS
)


@contextlib.contextmanager
def open_agent(config):
    """Yield an agent, its actor, state and first inputs. The normalizer differs from the rollout's."""
    with open_rollout_runner(Drift, {"effort": 3}, config, batch_size=2000, num_envs=20) as (
        runner,
        actor,
        rng,
    ):
        rollout = runner.collect(actor.initial_parameters, rng)
    inputs = UpdateInputs(
        batch=rollout.batch,
        annotations=rollout.annotations,
        episode_lengths=EpisodeLengthStatistics(20, 20, truncated_fraction=1, time_limit_fraction=1),
        costs=MeanEstimate(*(field[1:] for field in estimate_means(rollout.episodes, runner.per_step))),
        on_policy_fraction=np.ones(1),
        power_model=EvaluationPowerModel.create(runner.limits, 10**5, 0.95),
    )
    normalizer = NormalizerParameters(np.float32([0.3, 7]), np.float32([2, 0]))
    with contextlib.closing(create_agent(config, AgentSpec(actor, runner.limits, 2000), rng)) as agent:
        yield agent, actor, agent.init(actor.initial_parameters._replace(normalizer=normalizer)), inputs


def test_metrics_describe_the_weights_adopted_after_backtracking():
    with open_agent(LARGE_STEP_CPO) as (agent, actor, before, inputs):
        after, metrics = agent.update(before, inputs, 0.0)
    metrics = label_by_limit({"effort": None}, metrics)
    assert metrics["backtracks"] > 0 and metrics["status"] in ("step", "recovery")
    obs, actions = inputs.batch.obs.reshape(2000, 2), np.ravel(inputs.batch.actions)
    old, new = (np.asarray(actor.bind(state.policy)(obs, None), float).T for state in (before, after))
    (old_mean, old_std), (new_mean, new_std) = ((mean, np.exp(log)) for mean, log in (old, new))
    kl = np.log(new_std / old_std) + (old_std**2 + (old_mean - new_mean) ** 2) / (2 * new_std**2) - 0.5
    assert metrics["kl"] == pytest.approx(kl.mean(), rel=1e-4) and metrics["kl"] <= 3

    # The untrained critic predicts the batch's mean at every step, so with λ = 1 an advantage is the
    # discounted sum of the centered signal over the rest of its episode.
    ratios = norm.pdf(actions, new_mean, new_std) / norm.pdf(actions, old_mean, old_std)
    by_episode, lags = inputs.batch.signals.reshape(5, 20, 20, 2), np.arange(20) - np.arange(20)[:, None]
    for column, discount, unit, logged in [
        (0, 0.9, 1, metrics["reward_surrogate"]),
        (1, 1 - 0.01 * (20 / 500) ** 2, 20, metrics["cost_surrogates"]["effort"]),
    ]:
        centered = by_episode[..., column] - by_episode[..., column].mean()
        returns = np.einsum("ts,esn->etn", np.triu(float(discount) ** lags), centered).ravel()
        assert logged == pytest.approx(unit * np.mean((ratios - 1) * (returns - returns.mean())), rel=2e-3)


@pytest.mark.parametrize("config", [LARGE_STEP_CPO, sf.P3O(**SETTINGS)], ids=["trust-region", "first-order"])
def test_non_finite_gradient_leaves_the_weights_unchanged(config):
    with open_agent(config) as (agent, _, before, inputs):
        broken = inputs._replace(batch=inputs.batch._replace(actions=inputs.batch.actions * jnp.inf))
        after, metrics = agent.update(before, broken, 0.0)
    assert (metrics["status"], metrics["kl"]) == (StepStatus.FAILED, 0)
    np.testing.assert_array_equal(after.policy.weights, before.policy.weights)


class SaturatedNetwork(eqx.Module):
    """Starts at logits of about (30, -30)."""

    layer: eqx.nn.Linear

    def __init__(self, inputs, outputs, key):
        self.layer = eqx.nn.Linear(inputs, outputs, key=key)

    def __call__(self, features):
        return self.layer(features) + jnp.array([30.0, -30.0])


def test_initial_kl_is_zero_with_extreme_logits_and_a_changing_normalizer(monkeypatch):
    linearize, divergences = NaturalGradient._linearize, []

    def spy(self, parameters, batch, advantages, *rest):
        linearization = linearize(self, parameters, batch, advantages, *rest)
        jax.debug.callback(
            divergences.append,
            self._evaluate(parameters, batch, advantages, linearization.distributions, 0.0).kl,
        )
        return linearization

    class DriftingObservation(Bandit):
        def reset(self, **options):
            self.obs = self.obs + np.float32(self.np_random.random())
            return super().reset(**options)

    monkeypatch.setattr(NaturalGradient, "_linearize", spy)
    run = sf.train(
        DriftingObservation,
        {"cost": 0.5},
        sf.CPO(replay=False, **SETTINGS),
        steps=3000,
        network=SaturatedNetwork,
    )
    assert len(divergences) == len(run.metrics) and np.abs(divergences).max() < 1e-9
    assert np.isfinite(run.policy.parameters.weights).all() and frequencies(run.policy, [0.0], 2)[0] == 1


def test_recurrent_state_counts_as_one_input_and_starts_unread():
    box, rng = spaces.Box(-1, 1, (2,)), np.random.default_rng(0)
    spec = PolicySpec(ObservationSpec.from_space(box), ActionSpec.from_space(box), (64,), 0.5, 0)
    feedforward, recurrent = (Actor(add_memory(spec, 2, is_recurrent)) for is_recurrent in (False, True))
    inputs = rng.normal(size=(5000, recurrent.observations.size)) * rng.uniform(
        size=recurrent.observations.size
    )
    normalizer = (
        ObservationMoments.empty(recurrent.observations).update(inputs).to_normalizer(recurrent.observations)
    )
    features = compute_features(recurrent.observations, normalizer, inputs)
    assert features[:, -RECURRENT_SIZE:].var(axis=0).sum() == pytest.approx(1, rel=1e-4)

    feedforward_weight, weight = (
        actor.split_weights(actor.initial_parameters.weights)["hidden.0.weight"]
        for actor in (feedforward, recurrent)
    )
    assert not weight[-RECURRENT_SIZE:].any()
    assert weight[:-RECURRENT_SIZE].std() == pytest.approx(feedforward_weight.std(), rel=0.15)
