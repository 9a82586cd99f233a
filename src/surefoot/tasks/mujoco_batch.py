"""A batch of MuJoCo simulations in which divergence ends only the episode that it occurs in."""

import contextlib
from collections.abc import Callable, Iterator

import loky
import mujoco
import mujoco.batch
import numpy as np
from jaxtyping import Float, Int

from surefoot.envs.native_batch import Transition

# A simulation has diverged once an observation reaches this magnitude.
MAX_OBSERVATION_MAGNITUDE = 1e9


def disable_default_log_file() -> None:
    """Stop MuJoCo from writing MUJOCO_LOG.TXT to the working directory. A user's own log file is kept."""
    config = mujoco.MjLogConfig.get()
    if config.logfile == "MUJOCO_LOG.TXT":
        config.logto_file = False
        config.set()


class BatchedPhysics:
    """A `mujoco.batch.Batch` of `num_envs` simulations, with a failure flag for each."""

    def __init__(self, model: mujoco.MjModel, num_envs: int) -> None:
        disable_default_log_file()
        is_sleep_enabled = bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP)
        self.model = model
        # MuJoCo's default counts all cores, including those outside this process's affinity or quota.
        thread_count = min(num_envs, loky.cpu_count())
        self.batch = mujoco.batch.Batch(model, num_envs, nthread=thread_count, persistent=is_sleep_enabled)
        self._warnings = np.asarray(self.batch.warning)
        self._failed = np.zeros(num_envs, bool)

    def reset(self, indices: Int[np.ndarray, " M"]) -> None:
        """Restore the model's default state. The caller then sets the state and calls `batch.forward`."""
        self.batch.reset(indices, stage=mujoco.mjtStage.mjSTAGE_NONE)
        self._failed[indices] = False

    @contextlib.contextmanager
    def record_failures(self) -> Iterator[None]:
        """Catch `SimulationError`, and flag the simulations that it names for `mask_diverged`."""
        try:
            yield
        except mujoco.batch.SimulationError as error:
            self._failed[error.ids] = True

    def mask_diverged(
        self, previous_obs: Float[np.ndarray, "N D"], obs: Float[np.ndarray, "N D"], transition: Transition
    ) -> tuple[Float[np.ndarray, "N D"], Transition]:
        """Replace each diverged step by a truncation with `previous_obs`, reward 0 and cost 1.

        Returns:
            The observations, and the transition with the mask added as `info["diverged"]`.
        """
        reward, terminated, truncated, info = transition
        is_bounded = np.abs(obs).max() < MAX_OBSERVATION_MAGNITUDE  # False for NaN
        if is_bounded and not self._warnings.any() and not self._failed.any():
            return obs, (reward, terminated, truncated, info | {"diverged": self._failed.copy()})
        diverged = (
            self._failed
            | self._warnings.reshape(len(obs), -1).any(axis=1)
            | ~(np.abs(obs).max(axis=1) < MAX_OBSERVATION_MAGNITUDE)
        )
        info = {name: np.where(diverged, name == "cost", values) for name, values in info.items()}
        transition = (
            np.where(diverged, 0, reward),
            terminated & ~diverged,
            truncated | diverged,
            info | {"diverged": diverged},
        )
        return np.where(diverged[:, None], previous_obs, obs), transition

    def step_rk4(self, integrate_position: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        """Take one classical Runge-Kutta substep, as MuJoCo does, but with sensors from the last stage.

        Args:
            integrate_position: Maps `qpos` (N, nq) and a displacement (N, nv) to the new `qpos`.
        """
        batch, timestep = self.batch, self.model.opt.timestep
        position, velocity = batch.qpos.copy(), batch.qvel.copy()
        velocities, accelerations = [], []
        for next_stage_fraction in (0.5, 0.5, 1.0, None):
            batch.forward()
            velocities.append(batch.qvel.copy())
            accelerations.append(batch.qacc.copy())
            if next_stage_fraction:
                batch.qpos = integrate_position(position, next_stage_fraction * timestep * velocities[-1])
                batch.qvel = velocity + next_stage_fraction * timestep * accelerations[-1]
        displacement, velocity_change = (
            timestep / 6 * (k[0] + 2 * k[1] + 2 * k[2] + k[3]) for k in (velocities, accelerations)
        )
        batch.qpos = integrate_position(position, displacement)
        batch.qvel = velocity + velocity_change
        batch.qacc_warmstart = accelerations[-1]
