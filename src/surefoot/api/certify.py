"""`certify` and `compare`: confidence bounds for any policy, from fresh episodes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from surefoot.api.environments import open_env
from surefoot.api.evaluation_arguments import EvaluationArguments, resolve_evaluation_arguments
from surefoot.api.exact_evaluation import ExactEvaluator
from surefoot.api.logged_dispatch import dispatch_logged_data
from surefoot.api.reference_policies import resolve_policy
from surefoot.api.run import Run
from surefoot.constraints.limit import Limit, get_cost_names
from surefoot.core.errors import BadInput
from surefoot.core.run_config import RunConfig
from surefoot.core.trajectory import EpisodeStatistics
from surefoot.core.validation import (
    NonNegativeInt,
    OpenUnitFloat,
    PositiveFloat,
    PositiveInt,
    ValidatedConfig,
    reject_unknown_keywords,
    validate_value,
)
from surefoot.data.runner_factory import build_env_spec, create_rollout_runner
from surefoot.envs.base import EnvSpec
from surefoot.envs.factory import EnvFactory
from surefoot.envs.reward_cost import SignalReader, Step
from surefoot.evaluation.certificate import Certificate, Comparison
from surefoot.evaluation.certifier import Certifier
from surefoot.evaluation.comparison import compare_exactly, compare_samples
from surefoot.evaluation.episode_sampler import EpisodeSampler
from surefoot.evaluation.evaluation_data import EvaluationData
from surefoot.evaluation.rollout_source import EvaluationBudget
from surefoot.evaluation.scenario_evaluation import Pilots, evaluate_scenarios
from surefoot.evaluation.scenario_results import combine_certificates, combine_comparisons
from surefoot.evaluation.sequential_test import sample_until_decided
from surefoot.jax_utils.runtime import configure_jax
from surefoot.policies.base import Policy
from surefoot.policies.conversion import to_stateful_policy
from surefoot.policies.neural import NetworkFactory
from surefoot.policies.protocol import StatefulPolicy
from surefoot.storage.config_file import get_file_path
from surefoot.storage.policy_loader import load

MAX_EPISODES = 10_000_000
_STEPS_PER_EPISODE = 200  # the default budget where episodes never end


@dataclass(frozen=True, kw_only=True)
class _EvaluationOptions(ValidatedConfig):
    confidence: OpenUnitFloat | None
    episodes: PositiveInt
    seed: NonNegativeInt
    steps: PositiveInt | None
    deterministic: bool
    stop_early: bool
    discount: OpenUnitFloat | None
    max_episode_steps: PositiveInt | None
    use_action_mask: bool | None
    workers: NonNegativeInt | None
    step_timeout: PositiveFloat | None
    # Validated where they are used.
    env_kwargs: Any
    scenarios: Any
    cost: Any
    reward: Any
    network: Any


@reject_unknown_keywords
@dispatch_logged_data("env", "surefoot.api.certify_logged:certify_logged")
def certify(
    policy: object,
    env: object = None,
    limits: Mapping[str, float | Limit] | None = None,
    confidence: float | None = None,
    episodes: int = 1000,
    seed: int = 0,
    *,
    steps: int | None = None,
    deterministic: bool = False,
    stop_early: bool = True,
    discount: float | None = None,
    max_episode_steps: int | None = None,
    use_action_mask: bool | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: Callable[[Step], Mapping[str, object]] | None = None,
    reward: Callable[[Step], object] | None = None,
    network: NetworkFactory | None = None,
) -> Certificate:
    """Run `policy` until each limit is shown to be met, one is violated, or the budget is spent.

    Args:
        policy: A `Policy`, a table, a function `obs -> action`, a controller with `reset()`, either as
            `"file.py:name"`, a `Run` or a run directory. A run supplies the default of each of its arguments.
        env: The environment, in any form that `train` takes. A `FiniteCMDP` is evaluated exactly, and
            a `Dataset` gives off-policy bounds from its logged episodes.
        limits: Maps each name to a number or a `Limit`.
        confidence: The probability that all the upper bounds hold: the run's, or else 0.95.
        episodes: The most episodes to use as samples.
        seed: Seeds the environment and the policy's sampling.
        steps: The budget of a continuing task; 200 times `episodes` by default.
        deterministic: Certify the policy's mean or most likely action.
        stop_early: If False, spend the whole budget even when the verdict is decided.
        discount: For limits of the kind "discounted".
        max_episode_steps: Truncate episodes at this length.
        use_action_mask: Read `info["action_mask"]`.
        workers: The number of worker processes; chosen by timing by default.
        step_timeout: The seconds after which a step counts as a failure of the environment.
        env_kwargs: The arguments of the environment's constructor.
        scenarios: Maps names to further `env_kwargs`. Every limit is tested in each, with its own budget of
            episodes, and the confidence is joint. A run supplies its own, unless `env_kwargs` sets an
            argument that they vary. `{}` discards them.
        cost: Computes costs by name from a `Step`. They add to, or override, those in `info`.
        reward: Maps a step to its reward.
        network: The factory of a stored policy's own network.

    Returns:
        The bounds on the return and on each limited quantity, and the verdict.
    """
    options = _EvaluationOptions(
        confidence=confidence, episodes=episodes, seed=seed, steps=steps, deterministic=deterministic,
        stop_early=stop_early, discount=discount, max_episode_steps=max_episode_steps,
        use_action_mask=use_action_mask, workers=workers, step_timeout=step_timeout, env_kwargs=env_kwargs,
        scenarios=scenarios, cost=cost, reward=reward, network=network,
    )  # fmt: skip
    return _run_evaluation(
        lambda setup: _certify_policy(setup, policy),
        combine_certificates,
        _resolve_arguments(policy, env, limits, options),
        options,
    )


@reject_unknown_keywords
def compare(
    first: object,
    second: object,
    env: object = None,
    limits: Mapping[str, float | Limit] | None = None,
    confidence: float | None = None,
    episodes: int = 1000,
    seed: int = 0,
    *,
    steps: int | None = None,
    deterministic: bool = False,
    stop_early: bool = False,
    discount: float | None = None,
    max_episode_steps: int | None = None,
    use_action_mask: bool | None = None,
    workers: int | None = None,
    step_timeout: float | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: Callable[[Step], Mapping[str, object]] | None = None,
    reward: Callable[[Step], object] | None = None,
    network: NetworkFactory | None = None,
) -> Comparison:
    """Run each policy for `episodes` episodes, and bound the differences in return and in each cost.

    The arguments are those of `certify`, and a run given as `first` supplies their defaults. A comparison
    spends its whole budget, whatever `stop_early` is.
    """
    options = _EvaluationOptions(
        confidence=confidence, episodes=episodes, seed=seed, steps=steps, deterministic=deterministic,
        stop_early=stop_early, discount=discount, max_episode_steps=max_episode_steps,
        use_action_mask=use_action_mask, workers=workers, step_timeout=step_timeout, env_kwargs=env_kwargs,
        scenarios=scenarios, cost=cost, reward=reward, network=network,
    )  # fmt: skip
    return _run_evaluation(
        lambda setup: _compare_policies(setup, first, second),
        combine_comparisons,
        _resolve_arguments(first, env, limits, options),
        options,
    )


def _certify_policy(setup: _EvaluationSetup, policy: object) -> Certificate:
    loaded = setup.load_policy(policy)
    if certificate := setup.get_exact_certificate(loaded):
        return setup.finalize_certificate(certificate, loaded)
    with setup.open_sampler(loaded, rng_index=0) as (sampler, certifier):
        if setup.stops_early:
            certificate = sample_until_decided(sampler, certifier)
        else:
            certificate = certifier.certify(sampler.collect_samples())
    return setup.finalize_certificate(certificate, loaded)


def _compare_policies(setup: _EvaluationSetup, first: object, second: object) -> Comparison:
    loaded_policies = [setup.load_policy(policy) for policy in (first, second)]
    exact = [(setup.get_exact_certificate(loaded), loaded) for loaded in loaded_policies]
    certificates = [setup.finalize_certificate(result, loaded) for result, loaded in exact if result]
    if len(certificates) == len(loaded_policies):
        return compare_exactly(*certificates)
    datasets: list[EvaluationData] = []
    certificates = []
    for index, loaded in enumerate(loaded_policies):
        step_range = datasets[0].step_range if datasets else None
        with setup.open_sampler(loaded, rng_index=index, step_range=step_range) as (sampler, certifier):
            datasets.append(sampler.collect_samples())
        certificates.append(setup.finalize_certificate(certifier.certify(datasets[-1]), loaded))
    return compare_samples(certifier, datasets[0], datasets[1], certificates)


class _LoadedPolicy(NamedTuple):
    """A policy that is ready to be evaluated."""

    policy: object
    env_spec: EnvSpec
    stateful_policy: StatefulPolicy
    exact: Certificate | None  # of the limits that a finite model evaluates exactly


class _EvaluationSetup:
    """One open environment and its limits, shared by every policy of a call."""

    def __init__(
        self,
        arguments: EvaluationArguments,
        options: _EvaluationOptions,
        factory: EnvFactory,
        certifier: Certifier,
    ) -> None:
        self._arguments, self._options, self._factory = arguments, options, factory
        self._certifier = certifier
        self._run_config = RunConfig(
            steps=options.steps or _STEPS_PER_EPISODE * options.episodes,
            seed=options.seed,
            workers=options.workers,
            step_timeout=options.step_timeout or arguments.step_timeout,
            max_episode_steps=arguments.max_episode_steps,
            use_action_mask=arguments.use_action_mask,
            confidence=certifier.confidence,
        )
        self.stops_early = options.stop_early
        self.pilots: list[EpisodeStatistics | None] = []
        self._evaluator = None
        if arguments.cost is None and arguments.reward is None:
            self._evaluator = ExactEvaluator.create(arguments.env, arguments.limits, self._run_config)

    def load_policy(self, policy: object) -> _LoadedPolicy:
        arguments, deterministic = self._arguments, self._options.deterministic
        if isinstance(policy, str | os.PathLike):
            path = os.fspath(policy)
            policy = (
                resolve_policy(path) if get_file_path(path) else load(path, network=self._options.network)
            )
        policy = policy.policy if isinstance(policy, Run) else policy
        signal_reader = SignalReader(get_cost_names(arguments.limits), arguments.cost, arguments.reward)
        env_spec = build_env_spec(
            self._factory, signal_reader, self._run_config, policy if isinstance(policy, Policy) else None
        )
        if deterministic and callable(policy) and not isinstance(policy, Policy):
            raise BadInput("deterministic=True is for a policy. A function is certified as it acts.")
        stateful_policy = to_stateful_policy("The policy", policy, env_spec, deterministic)
        exact = self._evaluator.certify(policy, deterministic) if self._evaluator else None
        return _LoadedPolicy(policy=policy, env_spec=env_spec, stateful_policy=stateful_policy, exact=exact)

    def get_exact_certificate(self, loaded: _LoadedPolicy) -> Certificate | None:
        """Return the certificate if no limit needs samples."""
        return loaded.exact if self._evaluator and self._evaluator.is_complete else None

    @contextlib.contextmanager
    def open_sampler(
        self, loaded: _LoadedPolicy, *, rng_index: int, step_range: tuple[int, int] | None = None
    ) -> Iterator[tuple[EpisodeSampler, Certifier]]:
        """`rng_index` selects an independent random stream for each policy."""
        arguments, run_config, episodes = self._arguments, self._run_config, self._options.episodes
        scenario_index = [*arguments.scenarios].index(arguments.scenario) if arguments.scenario else 0
        rng = np.random.default_rng([run_config.seed, rng_index, 2, scenario_index])
        budget = EvaluationBudget(
            episodes=episodes,
            steps=run_config.steps,
            min_horizon=arguments.training_horizon or 0,
            step_range=step_range,
        )
        runner = create_rollout_runner(
            self._factory, loaded.env_spec, loaded.stateful_policy, arguments.limits, arguments.discount,
            run_config, rng, episodes,
        )  # fmt: skip
        with contextlib.closing(runner):
            exact_costs = loaded.exact.costs if loaded.exact else {}
            sampler = EpisodeSampler(runner, loaded.stateful_policy.initial_parameters, rng, budget)
            yield sampler, dataclasses.replace(self._certifier, limits=runner.limits, exact_costs=exact_costs)
        self.pilots.append(sampler.pilot)

    def finalize_certificate(self, certificate: Certificate, loaded: _LoadedPolicy) -> Certificate:
        """Add the hashes of what was evaluated. If `limits` was omitted, set the verdict to "undecided"."""
        certificate = dataclasses.replace(
            certificate,
            task=loaded.env_spec.labels.task,
            policy_sha256=loaded.stateful_policy.sha256,
            deterministic=loaded.stateful_policy.deterministic,
            fingerprints=self._arguments.get_fingerprints(self._factory, loaded.env_spec, loaded.policy),
        )
        return self._arguments.require_limits(certificate)


def _resolve_arguments(
    policy: object, env: object, limits: Mapping[str, float | Limit] | None, options: _EvaluationOptions
) -> EvaluationArguments:
    if options.episodes > MAX_EPISODES:
        raise BadInput(f"A certificate takes at most {MAX_EPISODES:,} episodes.")
    return resolve_evaluation_arguments(
        policy, env=env, limits=limits, env_kwargs=options.env_kwargs, scenarios=options.scenarios,
        cost=options.cost, reward=options.reward, network=options.network, discount=options.discount,
        max_episode_steps=options.max_episode_steps, use_action_mask=options.use_action_mask,
    )  # fmt: skip


def _run_evaluation[R: (Certificate, Comparison)](
    evaluate: Callable[[_EvaluationSetup], R],
    combine: Callable[[Mapping[str, R]], R],
    arguments: EvaluationArguments,
    options: _EvaluationOptions,
) -> R:
    """Evaluate the environment, or else its scenarios. One is open at a time, so none affects another."""
    configure_jax()

    def evaluate_scenario(name: str | None, certifier: Certifier) -> tuple[R, Pilots]:
        selected = arguments.select_scenario(name) if name else arguments
        env_kwargs = validate_value("env_kwargs", selected.env_kwargs, dict[str, Any])
        with contextlib.closing(open_env(selected.env, env_kwargs)) as factory:
            setup = _EvaluationSetup(selected, options, factory, certifier)
            return evaluate(setup), setup.pilots

    certifier = arguments.create_certifier(options.confidence or arguments.confidence or RunConfig.confidence)
    if not arguments.scenarios:
        return evaluate_scenario(None, certifier)[0]
    return combine(evaluate_scenarios(arguments.scenarios, certifier, evaluate_scenario))
