"""The inputs of the `features` section, at given sizes. Each file is made once, and then kept."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np

import surefoot as sf
from benchmarks import wide_env
from benchmarks.harness import FIRST_SEED, get_option, make_slug, measure_command
from tests.support.finite_models import build_grid_world

ENV, CONTROLLER = (f"{wide_env.__file__}:{name}" for name in ("Wide", "control"))
ROBOT_TASK = "SafetyPointGoal1-v0"  # `benchmarks.runs` would import JAX, and so raise every peak of memory
DITHER_STD, LOGGED_EPISODE_LENGTH = 0.3, 10


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Each field's default is the usual size."""

    features: int = 40
    actions: int = 2
    limits: int = 2
    scenarios: int = 2
    steps: int = 10_000
    width: int = 64
    history: int = 4
    seeds: int = 2
    episodes: int = 200
    rows: int = 20_000
    states: int = 10_000
    runs: int = 5
    frames: int = 100

    def get_task(self, actions=1, length=100):
        """Return the environment and its limits, as Python arguments and as command-line options."""
        limits = {f"cost{i}": 0.15 * length for i in range(self.limits)}
        sizes = {"observations": self.features, "costs": self.limits, "actions": actions, "length": length}
        options = [f"--limit={name}={value}" for name, value in limits.items()]
        options += [f"--env-kwarg={name}={value}" for name, value in sizes.items()]
        return {"limits": limits, "env_kwargs": sizes}, options

    def get_run(self):
        arguments = [ENV, *self.get_task(self.actions)[1], f"--set=hidden_sizes=[{self.width},32]"]
        path = _get_path("run", self.features, self.actions, self.limits, self.width)
        return _train(path, *arguments, "--steps=5k", "--no-replay")

    def get_robot_run(self):
        return _train(_get_path("robot"), ROBOT_TASK, "--steps=50k")

    def get_run_copies(self):
        """Return copies of one run, without its policy, that a report takes for different seeds."""
        copies = [_get_path("copy", seed) for seed in range(self.runs)]
        for seed, copy in enumerate(copies):
            if copy.exists():
                continue
            shutil.copytree(self.get_run(), copy, ignore=shutil.ignore_patterns("*.safetensors"))
            config, certificate = copy / "config.toml", copy / "certificate.json"
            config.write_text(config.read_text().replace(f"seed = {FIRST_SEED}", f"seed = {seed}"))
            document = json.loads(certificate.read_text()) | {"policy_sha256": f"{seed:064x}"}
            certificate.write_text(json.dumps(document))
        return copies

    def get_log(self, suffix=".parquet"):
        """Return a log of the dithered controller."""
        if not (path := _get_path("log", self.rows, self.features, self.limits, suffix)).exists():
            rng = np.random.default_rng(FIRST_SEED)
            obs, noise = rng.uniform(-1, 1, (self.rows, self.features)), rng.normal(size=self.rows)
            actions = wide_env.control(obs.T)[0] + DITHER_STD * noise
            clipped = actions.clip(-1, 1)
            sf.Dataset(
                obs,
                actions[:, None],
                clipped * obs[:, 0],
                np.arange(self.rows) // LOGGED_EPISODE_LENGTH,
                costs={f"cost{i}": np.abs(clipped * obs[:, -1 - i]) for i in range(self.limits)},
                probabilities=np.exp(-(noise**2) / 2) / (DITHER_STD * np.sqrt(2 * np.pi)),
                action_space=wide_env.Wide().action_space,
            ).save(path)
        return path

    def get_model(self, suffix):
        """Return a slippery grid with the costs `a` and `b`. A .tra or .drn file has only its rewards."""
        if (path := _get_path("model", self.states, suffix)).exists():
            return path
        matrix, rewards, costs = build_grid_world(self.states)
        rewards = np.abs(rewards)  # so that the least total is finite
        (state_count, action_count), entries = rewards.shape, matrix.tocoo()
        if suffix == ".csv":
            sf.FiniteCMDP(matrix, rewards, costs, discount=0.99).to_csv(path)
        elif suffix == ".npz":
            arrays = {f"transitions_{name}": getattr(matrix, name) for name in ("data", "indices", "indptr")}
            np.savez(path, rewards=rewards, **arrays, **{f"cost_{name}": x for name, x in costs.items()})
        elif suffix == ".tra":
            header = f"{state_count} {rewards.size} {matrix.nnz}"
            for file, values in (path, entries.data), (path.with_suffix(".trew"), rewards.flat[entries.row]):
                table = np.column_stack([*np.divmod(entries.row, action_count), entries.col, values])
                np.savetxt(file, table, "%.15g", header=header, comments="")
        else:
            lines = ["@type: MDP\n@reward_models\nreward\n@model"]
            for row, reward in enumerate(rewards.flat):
                state, action = divmod(row, action_count)
                lines += [f"state {state}"] * (action == 0) + [f"action {action} [{reward}]"]
                indices = range(*matrix.indptr[row : row + 2])
                lines += [f"{matrix.indices[index]} : {matrix.data[index]}" for index in indices]
            path.write_text("\n".join(lines))
        return path


def _get_path(*parts):
    directory = Path(get_option("folder"), "runs", "features")
    directory.mkdir(parents=True, exist_ok=True)
    return directory / make_slug(*parts)


def _train(path, *arguments):
    if not (path / "certificate.json").exists():
        shutil.rmtree(path, ignore_errors=True)
        measure_command("train", *arguments, f"--seed={FIRST_SEED}", f"--out={path}", "--quiet", cached=True)
    return path
