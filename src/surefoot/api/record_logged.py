"""`record`: episodes of a policy in a simulator, as a `Dataset` with the actions' probabilities."""

import contextlib
import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from surefoot.api.certify_logged import load_logged_policy
from surefoot.api.environments import open_env
from surefoot.api.evaluation_arguments import EvaluationArguments, resolve_evaluation_arguments
from surefoot.constraints.limit import get_cost_names
from surefoot.constraints.scenarios import add_scenario_context
from surefoot.core.errors import BadInput, SurefootError
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import NonNegativeInt, PositiveInt, ValidatedConfig, reject_unknown_keywords
from surefoot.data.runner_factory import create_env_spec
from surefoot.envs.base import EnvSpec
from surefoot.envs.reward_cost import (
    SignalReader,
    Step,
    add_error_context,
    parse_reset_result,
    parse_step_result,
    to_flag,
)
from surefoot.offline.action_sampler import ActionSampler
from surefoot.offline.dataset import Dataset
from surefoot.offline.formats.log_writer import validate_log_path
from surefoot.offline.log_spaces import reject_nested_actions, to_action_space, to_observation_space
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory

#: An episode of an environment with no time limit is an error beyond this length.
MAX_UNLIMITED_EPISODE_STEPS = 100_000
MAX_EPISODES = 10_000_000


@dataclass(frozen=True, kw_only=True)
class _Options(ValidatedConfig):
    episodes: PositiveInt
    seed: NonNegativeInt
    costs: tuple[str, ...]


@reject_unknown_keywords
def record(
    policy: object,
    env: object = None,
    episodes: int = 1000,
    seed: int = 0,
    *,
    costs: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    scenarios: Mapping[str, Mapping[str, object]] | None = None,
    cost: Callable[[Step], Mapping[str, object]] | None = None,
    reward: Callable[[Step], object] | None = None,
    network: NetworkFactory | None = None,
) -> Dataset:
    """Run `policy` in one instance of `env` at a time, and return its episodes as a log.

    Args:
        policy: As for `certify`, or a `Dither`. A run supplies the default of every argument that it has.
        env: The environment, in any form that `replay` takes.
        episodes: The number of episodes.
        seed: Seeds every reset and the policy's sampling.
        costs: The names of the costs to record. By default, those of the run's or the task's limits.
        out: A new .parquet or .csv file to save the log in.
        max_episode_steps: Truncate episodes at this length.
        env_kwargs: As for `certify`.
        scenarios: As for `certify`. Each episode is of a uniformly random scenario, which is not recorded.
        cost: As for `certify`.
        reward: As for `certify`.
        network: As for `certify`.

    Returns:
        The log. It has probabilities unless `policy` is a function that returns actions, has memory of its
        own, or is deterministic with continuous actions. Continuous actions are those before clipping.
    """
    arguments = resolve_evaluation_arguments(
        policy, env=env, env_kwargs=env_kwargs, scenarios=scenarios, cost=cost, reward=reward,
        network=network, max_episode_steps=max_episode_steps,
    )  # fmt: skip
    names = (
        get_cost_names(arguments.limits) if costs is None else [costs] if isinstance(costs, str) else costs
    )
    options = _Options(episodes=episodes, seed=seed, costs=names)  # type: ignore[arg-type]
    if options.episodes > MAX_EPISODES:
        raise BadInput(f"episodes={options.episodes:,} is above the {MAX_EPISODES:,} that can be recorded.")
    if arguments.use_action_mask:
        raise BadInput("The environment needs action masks, which a Dataset does not hold.")
    path = None if out is None else validate_log_path("out", out)
    policy, rng = load_logged_policy(policy, network), np.random.default_rng(options.seed)
    reader = SignalReader(tuple(dict.fromkeys(options.costs)), arguments.cost, arguments.reward)
    seeds = rng.choice(2**31, options.episodes, replace=False)
    parts = [arguments.select_scenario(name) for name in arguments.scenarios] or [arguments]
    # A random order keeps the episodes independent and identically distributed, as the bounds assume.
    part_indices = rng.integers(len(parts), size=options.episodes)
    spec = None
    blocks_by_seed: dict[int, list[np.ndarray]] = {}
    for index, part in enumerate(parts):
        with add_scenario_context(part.scenario):
            spec, part_blocks = _record_episodes(
                policy, part, reader, seeds[part_indices == index], rng, spec
            )
        blocks_by_seed |= part_blocks
    assert spec is not None
    blocks = [blocks_by_seed[seed] for seed in seeds.tolist()]
    observations, actions, probabilities, signals = map(np.concatenate, zip(*blocks, strict=True))
    has_probabilities = not np.isnan(probabilities).any()
    data = Dataset(
        observations, actions, signals[:, 0], np.repeat(np.arange(len(blocks)), [len(x[0]) for x in blocks]),
        dict(zip(reader.cost_names, signals[:, 1:].T, strict=True)),
        probabilities if has_probabilities else None,
        to_observation_space(spec.observations), to_action_space(spec.actions),
        logging_policy=policy if has_probabilities else None,
    )  # fmt: skip
    if path:
        data.save(path)
    return data


def _record_episodes(
    policy: object,
    arguments: EvaluationArguments,
    reader: SignalReader,
    seeds: np.ndarray,
    rng: np.random.Generator,
    previous_spec: EnvSpec | None,
) -> tuple[EnvSpec, dict[int, list[np.ndarray]]]:
    """Return the spec, whose spaces must be those of `previous_spec`, and the episode of each seed."""
    with contextlib.closing(open_env(arguments.env, arguments.env_kwargs)) as factory:
        reject_nested_actions(factory.spaces[1])
        run_config = RunConfig(max_episode_steps=arguments.max_episode_steps)
        spec = create_env_spec(
            factory, reader, run_config, policy if isinstance(policy, Policy) else previous_spec
        )
        sampler = ActionSampler(policy, spec.observations, spec.actions, rng)
        gym_env = factory.create_gymnasium_env()
        try:
            return spec, {seed: _record_episode(gym_env, spec, sampler, seed) for seed in seeds.tolist()}
        except SurefootError:
            raise
        except Exception as error:
            raise add_error_context(error, factory.name) from error


def _record_episode(env: gym.Env, spec: EnvSpec, sampler: ActionSampler, seed: int) -> list[np.ndarray]:
    """Return the observations, actions, probabilities, and rewards with costs of one episode."""
    (obs, _), rows = parse_reset_result(env.reset(seed=seed)), []
    sampler.reset()
    for _ in range(spec.max_episode_steps or MAX_UNLIMITED_EPISODE_STEPS):
        previous_obs = copy.deepcopy(obs)  # the policy or the environment may modify it in place
        action, logged_action, probability = sampler.sample_action(obs)
        obs, reward, terminated, truncated, info = parse_step_result(env.step(copy.copy(action)))
        flat_obs = np.concatenate([np.ravel(leaf.extract(previous_obs)) for leaf in spec.observations.leaves])
        signals = spec.signals.read_floats(Step(previous_obs, action, reward, obs, info))
        rows.append((flat_obs, logged_action, probability, signals))
        if to_flag("terminated", terminated) or to_flag("truncated", truncated):
            break
    else:
        if not spec.max_episode_steps:
            raise BadInput(f"An episode did not end in {len(rows):,} steps. Set max_episode_steps.")
    return [np.array(column) for column in zip(*rows, strict=True)]
