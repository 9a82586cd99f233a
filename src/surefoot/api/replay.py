"""`replay`: one episode of a policy as a GIF or an MP4."""

import contextlib
import copy
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from surefoot.api.environments import open_env, resolve_limits
from surefoot.api.run_reference import RunReference, get_run_directory
from surefoot.constraints.limit import get_cost_names
from surefoot.core.atomic_io import OutputFile, validate_new_file
from surefoot.core.errors import BadInput, SurefootError
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import NonNegativeInt, PositiveInt, validate_value
from surefoot.data.runner_factory import create_env_spec
from surefoot.envs.factory import EnvFactory
from surefoot.envs.reward_cost import (
    SignalReader,
    Step,
    add_error_context,
    get_action_mask,
    parse_reset_result,
    parse_step_result,
)
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory
from surefoot.reporting.video import VIDEO_FORMATS, VideoRecorder
from surefoot.storage.policy_loader import load
from surefoot.storage.stored_run import StoredRun
from surefoot.tasks.registry import find_task, make

# Frames are skipped to keep within both.
MAX_FRAME_COUNT, MAX_FRAMES_PER_SECOND = 500, 25
DEFAULT_STEPS_PER_SECOND = 10  # for an environment without metadata["render_fps"]


def replay(
    run: RunReference,
    out: str | os.PathLike[str],
    *,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    seed: int = 0,
    steps: int = 1000,
    deterministic: bool = False,
    cost: Callable[[Step], Any] | None = None,
    reward: Callable[[Step], Any] | None = None,
    network: NetworkFactory | None = None,
) -> Path:
    """Record one episode of a run's policy as a video, with a timeline of each cost.

    Args:
        run: A run, or its directory.
        out: A new .gif or .mp4 file.
        env: The environment. The default is the run's, which is known if it was given by name.
        env_kwargs: The environment's arguments. The default is the run's, with those of its first scenario.
        seed: Seeds the environment's reset and the policy's noise.
        steps: The maximum number of steps.
        deterministic: Whether the policy acts without noise.
        cost: The run's `cost` function, if it had one.
        reward: The run's `reward` function, if it had one.
        network: The run's `network` function, if it had one.

    Returns:
        The video's path.
    """
    directory, path = get_run_directory(run, "replay"), validate_new_file("out", out)
    stored = StoredRun(directory)
    if path.suffix.lower() not in VIDEO_FORMATS:
        raise BadInput(f"A replay is a {' or an '.join(VIDEO_FORMATS)} file, not {path.name}.")
    steps, seed = validate_value("steps", steps, PositiveInt), validate_value("seed", seed, NonNegativeInt)
    overrides = {"env": env, "env_kwargs": env_kwargs, "cost": cost, "reward": reward}
    arguments = stored.run_arguments.select_first_scenario().merge(overrides, tuple(overrides))
    policy = load(stored.path, seed, network)
    limits = resolve_limits(arguments["env"], arguments.get("limits"))
    reader = SignalReader(tuple(dict.fromkeys(get_cost_names(limits))), cost, reward)
    run_config = RunConfig(max_episode_steps=arguments.get("max_episode_steps"))
    with _open_gymnasium_env(arguments["env"], dict(arguments.get("env_kwargs", {}))) as (factory, gym_env):
        env_spec = create_env_spec(factory, reader, run_config, policy)
        max_steps = min(steps, env_spec.max_episode_steps or steps, factory.declared_length or steps)
        steps_per_second = getattr(gym_env, "metadata", {}).get("render_fps") or DEFAULT_STEPS_PER_SECOND
        frame_stride = math.ceil(max(max_steps / MAX_FRAME_COUNT, steps_per_second / MAX_FRAMES_PER_SECOND))
        recorder = VideoRecorder(
            reader.cost_names,
            limits={str(x.cost): x.value for x in limits.values() if x.constraint.is_episode_total},
            frames_per_second=min(steps_per_second / frame_stride, MAX_FRAMES_PER_SECOND),
        )
        try:
            _record_episode(
                gym_env,
                policy,
                reader,
                recorder,
                seed=seed,
                max_steps=max_steps,
                frame_stride=frame_stride,
                deterministic=deterministic,
                use_action_mask=stored.uses_masks,
            )
        except SurefootError:
            raise
        except Exception as error:
            raise add_error_context(error, factory.name) from error
    return _save_video(recorder, path)


def _record_episode(
    env: gym.Env,
    policy: Policy,
    reader: SignalReader,
    recorder: VideoRecorder,
    *,
    seed: int,
    max_steps: int,
    frame_stride: int,
    deterministic: bool,
    use_action_mask: bool,
) -> None:
    obs, info = parse_reset_result(env.reset(seed=seed))
    for step in range(max_steps):
        action = policy.act(obs, deterministic, get_action_mask(info) if use_action_mask else None)
        # The environment may modify the observation or the action in place before `reader` sees it.
        previous_obs = copy.deepcopy(obs)
        obs, reward, terminated, truncated, info = parse_step_result(env.step(copy.deepcopy(action)))
        recorder.add_step(reader.read_floats(Step(previous_obs, action, reward, obs, info)))
        if step % frame_stride == 0 or terminated or truncated or step == max_steps - 1:
            pixels: Any = env.render() if getattr(env, "render_mode", None) == "rgb_array" else None
            flat_obs = np.concatenate([np.ravel(leaf.extract(obs)) for leaf in policy.observations.leaves])
            recorder.add_frame(pixels, flat_obs)
        if terminated or truncated:
            return


def _save_video(recorder: VideoRecorder, path: Path) -> Path:
    output = OutputFile(path)
    try:
        # The encoders choose the format by the suffix, which `output`'s temporary file lacks.
        with tempfile.TemporaryDirectory() as temporary_directory, output.open("wb") as file:
            recorder.save(temporary_path := Path(temporary_directory, f"episode{path.suffix.lower()}"))
            file.write(temporary_path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror or error}.") from None
    return output.path


@contextlib.contextmanager
def _open_gymnasium_env(env: Any, env_kwargs: dict[str, Any]) -> Iterator[tuple[EnvFactory, gym.Env]]:
    """Yield the factory of `env`, and one Gymnasium environment, which renders if it can."""
    with contextlib.closing(_open_rendering_factory(env, env_kwargs)) as factory:
        if find_task(env):
            yield factory, make(env, render_mode="rgb_array", **env_kwargs)
        else:
            yield factory, factory.create_gymnasium_env()


def _open_rendering_factory(env: object, env_kwargs: dict[str, Any]) -> EnvFactory:
    """Open `env` with render_mode="rgb_array" if it supports that. At most one instance exists at a time."""
    factory = open_env(env, env_kwargs)
    if find_task(env) or not factory.make:
        return factory
    modes = getattr(factory.env, "metadata", {}).get("render_modes", ())
    if "rgb_array" not in modes or getattr(factory.env, "render_mode", None) == "rgb_array":
        return factory
    factory.close()
    try:
        return open_env(env, env_kwargs | {"render_mode": "rgb_array"})
    except BadInput:  # the user's factory need not accept render_mode
        return open_env(env, env_kwargs)
