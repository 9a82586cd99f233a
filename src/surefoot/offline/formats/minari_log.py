"""The reader of Minari datasets. Nothing is downloaded, and no environment is created."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from surefoot.core.errors import BadInput, format_name_suggestion
from surefoot.core.observation_spec import ObservationSpec
from surefoot.offline.formats.column_roles import ColumnRoles
from surefoot.offline.formats.log_table import LogArrays
from surefoot.offline.log_columns import ErrorLocator
from surefoot.offline.log_spaces import reject_nested_actions

if TYPE_CHECKING:
    from minari import EpisodeData, MinariDataset


def open_minari_dataset(path: Path) -> MinariDataset:
    """Open a dataset's directory or, if `path` does not exist, the local dataset with that id."""
    if not importlib.util.find_spec("minari"):
        raise BadInput(
            'Reading a Minari dataset needs Minari. Install it with: pip install "surefoot[minari]"'
        )
    import minari

    try:
        if path.is_dir():
            return minari.MinariDataset(path / "data" if (path / "data").is_dir() else path)
        return minari.load_dataset(path.as_posix(), download=False)
    except (ValueError, KeyError, ImportError, AssertionError) as error:
        raise BadInput(f"Cannot open it as a Minari dataset: {error}") from None


def read_minari_log(dataset: MinariDataset, roles: ColumnRoles) -> LogArrays:
    """Read every episode. Costs and probabilities come from `infos`."""
    for role in ("observations", "actions", "reward", "episode", "step"):
        if getattr(roles, role) is not None:
            raise BadInput(f"A Minari dataset defines its own {role}. Omit {role}=.")
    reject_nested_actions(dataset.action_space)
    leaves = ObservationSpec.from_space(dataset.observation_space).leaves
    keys = [*(roles.costs or ()), *([roles.probability] if roles.probability else [])]
    observations, actions, rewards, episode_ids = [], [], [], []
    infos: dict[str, list[np.ndarray]] = {key: [] for key in keys}
    for episode in dataset.iterate_episodes():
        if not (length := len(episode.rewards)):
            continue
        values = [np.asarray(leaf.extract(episode.observations))[:length] for leaf in leaves]
        observations.append(np.concatenate([x.reshape(length, -1) for x in values], axis=1))
        actions.append(episode.actions)
        rewards.append(episode.rewards)
        episode_ids.append(np.full(length, episode.id))
        for key, blocks in infos.items():
            blocks.append(_get_step_infos(episode, key))
    if not rewards:
        raise BadInput("The Minari dataset has no steps.")
    ids = np.concatenate(episode_ids)
    return LogArrays(
        observations=np.concatenate(observations),
        actions=np.concatenate(actions),
        rewards=np.concatenate(rewards),
        episodes=ids,
        costs={name: np.concatenate(infos[name]) for name in roles.costs or ()},
        probabilities=np.concatenate(infos[roles.probability]) if roles.probability else None,
        locator=ErrorLocator(lambda row: f"Episode {ids[row]}, step {row - (ids == ids[row]).argmax()}"),
        labels={},
        observation_space=dataset.observation_space,
        action_space=dataset.action_space,
    )


def _get_step_infos(episode: EpisodeData, key: str) -> np.ndarray:
    """Return one value per step. Minari's collector also stores the info of the reset, which is dropped."""
    if key not in (infos := episode.infos or {}):
        raise BadInput(
            f"Episode {episode.id} has no info {key!r}. {format_name_suggestion(key, infos)}".strip()
        )
    values, length = np.atleast_1d(infos[key]), len(episode.rewards)
    if len(values) not in (length, length + 1):
        raise BadInput(f"Episode {episode.id} has {length} steps, but {len(values)} values of info {key!r}.")
    return values[-length:]
