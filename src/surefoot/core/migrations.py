"""The format version of every stored file, and the migrations from earlier versions.

To change a stored key, append a migration to its format in `MIGRATIONS`, which increments the version.
"""

from collections.abc import Callable
from typing import Any, Literal

from surefoot.core.checksum import compute_checksum
from surefoot.core.errors import BadInput

type Document = dict[str, Any]
"""Parsed JSON or TOML. The document of a tensor file has its arrays under the key "arrays"."""

type FormatName = Literal[
    "config", "identity", "sweep", "certificate", "comparison", "checkpoint", "policy", "cpi"
]


def _escape_env_kwargs(config: Document) -> Document:
    """Config 1 to 2, which reserves the key `$type` in the values of `env_kwargs`."""

    def escape_value(value: object) -> object:
        if isinstance(value, dict):
            if "$type" in value:
                return {"$type": "dict", "items": [[key, escape_value(item)] for key, item in value.items()]}
            return {key: escape_value(item) for key, item in value.items()}
        return list(map(escape_value, value)) if isinstance(value, list) else value

    if not isinstance(env_kwargs := config.get("env_kwargs"), dict):
        return config
    return config | {"env_kwargs": {name: escape_value(value) for name, value in env_kwargs.items()}}


def _add_alpha_fractions(manifest: Document) -> Document:
    """Sweep 1 to 2. Each run of version 1 spent the whole alpha; together they count as the first batch."""
    return manifest | {"batch_count": 1, "alpha_fractions": {}}


def _add_adaptive_step_size(config: Document) -> Document:
    """Config 2 to 3. Until then, CPO's `margin_gain=0` also turned off the step-size control."""
    algorithm = config.get("algorithm")
    if not isinstance(algorithm, dict) or algorithm.get("name") != "cpo" or algorithm.get("margin_gain") != 0:
        return config
    return config | {"algorithm": {"adaptive_step_size": False} | algorithm}


def _add_controller_arrays(checkpoint: Document) -> Document:
    """Checkpoint 1 to 2. A damaged file keeps its checksum, so that it is still refused."""
    arrays = checkpoint.get("arrays")
    if not arrays or checkpoint["sha256"] != compute_checksum(arrays):
        return checkpoint
    arrays = arrays | {"state.tally.smallest": 0 * arrays["state.tally.measured"]}
    if "state.learner.rule.1.largest" in arrays:  # CPO's step-size control
        arrays["state.learner.rule.1.last_cost"] = arrays["state.learner.rule.0.expected"]
    if "stream.under_way.1.elapsed" in arrays:  # the next group whose episodes are staggered
        arrays["stream.under_way.2"] = 0 * arrays["state.clock.updates"] + 1
    return checkpoint | {"arrays": arrays, "sha256": compute_checksum(arrays)}


# Entry i of a format migrates version i + 1 to version i + 2.
MIGRATIONS: dict[FormatName, tuple[Callable[[Document], Document], ...]] = {
    "config": (_escape_env_kwargs, _add_adaptive_step_size),
    "identity": (),
    "sweep": (_add_alpha_fractions,),
    "certificate": (),
    "comparison": (),
    "checkpoint": (_add_controller_arrays,),
    "policy": (),
    "cpi": (),
}


def get_format_version(format_name: FormatName) -> int:
    return 1 + len(MIGRATIONS[format_name])


def migrate_document(format_name: FormatName, document: Document) -> Document:
    """Return `document` in the current version of its format. Without `format_version` it is current."""
    current_version = get_format_version(format_name)
    version = document.get("format_version", current_version)
    if type(version) is not int or not 1 <= version <= current_version:
        raise BadInput(
            f"The {format_name}'s format version is {version!r}, and this Surefoot reads up to "
            f"{current_version}. Upgrade Surefoot to read it."
        )
    for migrate in MIGRATIONS[format_name][version - 1 :]:
        document = migrate(document)
    return document | {"format_version": current_version}
