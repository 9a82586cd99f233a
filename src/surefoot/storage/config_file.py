"""`RunDefinition`, and the schema of `config.toml`.

The keys of settings and limits are the public parameter names of `train`, the algorithm configs and `Limit`.
"""

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tomli_w

from surefoot.constraints.limit import Limit, Limits, parse_limit
from surefoot.constraints.scenarios import Scenarios, expand_limits
from surefoot.core.config import AlgorithmConfig, get_algorithm_name, resolve_algorithm
from surefoot.core.errors import BadInput, make_unknown_name_error
from surefoot.core.migrations import Document, get_format_version, migrate_document
from surefoot.core.run_config import RunConfig
from surefoot.core.validation import PositiveInt, validate_value
from surefoot.storage.identity_file import Fingerprints, RunIdentity, read_identity, read_source_files
from surefoot.storage.resume_record import ResumeRecord
from surefoot.storage.stored_scenarios import decode_scenarios, encode_scenarios, has_unstored_values
from surefoot.storage.stored_values import Unstored, decode_arguments, encode_arguments, has_type_tags

_METADATA_KEYS = ("format_version", "versions", "chosen", "python_objects", "resumed")
_TASK_ARGUMENTS = ("env", "env_kwargs", "limits", "max_episode_steps", "use_action_mask", "confidence")
POLICY_ARGUMENTS = ("start_policy", "baseline")  # each is a path or `file.py:name` in a config
_LIBRARIES = ("surefoot", "jax", "equinox", "optax", "gymnasium", "numpy")


class ChosenSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The `[chosen]` table: the values that were adapted to the task."""

    env_name: str = msgspec.field(name="env_name", default="an environment")
    num_envs: PositiveInt | None = msgspec.field(name="num_envs", default=None)
    batch_size: int | None = msgspec.field(name="batch_size", default=None)
    evaluation_steps: float | None = msgspec.field(name="evaluation_steps", default=None)
    replay: bool = msgspec.field(name="replay", default=False)


@dataclass(frozen=True)
class RunDefinition:
    """The validated arguments of `train`, apart from the user's functions."""

    env: Any
    env_kwargs: dict[str, Any]
    limits: Limits
    algorithm: AlgorithmConfig
    run_config: RunConfig
    python_objects: tuple[str, ...]  # the names of the arguments that cannot be stored
    start_policy: str | None = None  # its absolute path, or `file.py:name`
    baseline: str | None = None  # likewise
    resume_records: tuple[ResumeRecord, ...] = ()
    alpha_fraction: float = 1.0  # this run's fraction of a sweep's alpha
    scenarios: Scenarios = dataclasses.field(default_factory=dict)

    @property
    def column_limits(self) -> Limits:
        """The learner's limits, and the keys of the metrics: one for each limit in each scenario."""
        return expand_limits(self.limits, self.scenarios)

    @property
    def has_start_policy(self) -> bool:
        return bool(self.start_policy) or "start_policy" in self.python_objects

    def with_steps(self, steps: int) -> RunDefinition:
        return dataclasses.replace(self, run_config=dataclasses.replace(self.run_config, steps=steps))

    def to_toml(self, chosen: Document | None = None) -> str:
        """`chosen` has the `ChosenSettings` and the algorithm's resolved defaults."""
        python_objects = list(self.python_objects)
        env_kwargs = encode_arguments(self.env_kwargs)
        # Version 2 adds only the type tags, so a config that has none stays readable as version 1.
        version = get_format_version("config") if any(map(has_type_tags, env_kwargs.values())) else 1
        document: Document = {"format_version": version}
        if isinstance(self.env, str | Path):
            document["env"] = make_env_path_absolute(str(self.env))
        else:
            python_objects.append("env")
        document |= {name: getattr(self, name) for name in POLICY_ARGUMENTS if getattr(self, name)}
        if any(value is Unstored.VALUE for value in decode_arguments(env_kwargs).values()):
            python_objects.append("env_kwargs")
        if self.scenarios:
            document["scenarios"] = encode_scenarios(self.scenarios)
            if has_unstored_values(decode_scenarios(document["scenarios"])):
                python_objects.append("scenarios")
        document |= _to_table(self.run_config) | {
            "python_objects": python_objects,
            "env_kwargs": env_kwargs,
            "limits": {name: _to_table(limit) for name, limit in self.limits.items()},
            "algorithm": {"name": get_algorithm_name(self.algorithm), **_to_table(self.algorithm)},
            "chosen": chosen or {},
            "versions": {"python": platform.python_version()}
            | {x: importlib.metadata.version(x) for x in _LIBRARIES},
        }
        if self.resume_records:
            document["resumed"] = [record.to_document() for record in self.resume_records]
        return tomli_w.dumps(document)

    def create_identity(
        self, config_text: str, fingerprints: Fingerprints, source_paths: Iterable[Path], directory: Path
    ) -> RunIdentity:
        """Return a new run's identity, from its `to_toml` and the files that its environment depends on."""
        paths = self.get_file_paths()
        source_files = read_source_files([*source_paths, *map(Path, paths)])
        return RunIdentity(
            fingerprints=fingerprints,
            config_digest=get_config_digest(tomllib.loads(config_text)),
            source_files=source_files,
            alpha_fraction=self.alpha_fraction,
        ).with_relative_paths([*paths, *(file.path for file in source_files)], directory)

    def get_file_paths(self) -> list[str]:
        """The absolute paths that `to_toml` writes."""
        reference = make_env_path_absolute(str(self.env)) if isinstance(self.env, str | Path) else ""
        policy_paths = [get_file_path(x) or x for x in (self.start_policy, self.baseline) if x]
        return [path for path in (get_file_path(reference), *policy_paths) if path]

    def find_differences(self, arguments: dict[str, Any]) -> list[str]:
        """Return the names of the stored `arguments` that differ from this definition's.

        A file is compared by its name, as it may have moved. Fingerprints compare its contents.
        """

        def normalize_arguments(values: dict[str, Any]) -> dict[str, object]:
            values = _to_table(RunConfig()) | values  # an older config lacks the settings added since
            env = values.get("env", "")
            env_kwargs = json.dumps(
                encode_arguments(values.get("env_kwargs", {})), sort_keys=True, default=str
            )
            values = values | {"scenarios": repr(encode_scenarios(values.get("scenarios", {})))}
            return values | {"env": Path(env).name if get_file_path(env) else env, "env_kwargs": env_kwargs}

        current = normalize_arguments(_parse_arguments(tomllib.loads(self.to_toml())))
        stored = normalize_arguments(arguments)
        return sorted(
            name for name in current.keys() | stored.keys() if current.get(name) != stored.get(name)
        )


class StoredConfig(NamedTuple):
    arguments: dict[str, Any]  # of `train`
    python_objects: list[str]  # the names of the arguments that could not be stored
    resume_records: list[ResumeRecord]
    chosen: ChosenSettings
    digest: str


def read_config(path: Path) -> StoredConfig:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise BadInput(f"Cannot read {path} as TOML in UTF-8: {error}") from None
    try:
        python_objects = validate_value("python_objects", document.get("python_objects", []), list[str])
        resumed = validate_value("resumed", document.get("resumed", []), list[dict])
        resume_records = list(map(ResumeRecord.from_document, resumed))
        chosen = validate_value("chosen", document.get("chosen", {}), ChosenSettings)
        digest, arguments = get_config_digest(document), _parse_arguments(document)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    identity = read_identity(path.parent)
    if file := get_file_path(arguments.get("env", "")):
        arguments["env"] = identity.resolve_path(file, path.parent) + arguments["env"].removeprefix(file)
    for name in POLICY_ARGUMENTS:
        if isinstance(reference := arguments.get(name), str):
            file = get_file_path(reference) or reference
            arguments[name] = identity.resolve_path(file, path.parent) + reference.removeprefix(file)
    return StoredConfig(arguments, python_objects, resume_records, chosen, digest)


def get_config_digest(document: Document) -> str:
    """Hash the entries of a parsed config that a certificate depends on, to detect a later edit."""
    entries = {name: document.get(name) for name in _TASK_ARGUMENTS}
    entries |= {"scenarios": document["scenarios"]} if "scenarios" in document else {}
    if isinstance(entries["env"], str) and get_file_path(entries["env"]):
        entries["env"] = Path(entries["env"]).name
    return hashlib.sha256(json.dumps(entries, sort_keys=True, default=str).encode()).hexdigest()


def _parse_arguments(document: Document) -> dict[str, Any]:
    document = migrate_document("config", document)
    known_keys = [
        "env",
        "env_kwargs",
        "scenarios",
        "limits",
        "algorithm",
        *POLICY_ARGUMENTS,
        *(field.name for field in dataclasses.fields(RunConfig)),
    ]
    arguments = {key: value for key, value in document.items() if key not in _METADATA_KEYS}
    for key in arguments.keys() - set(known_keys):
        raise make_unknown_name_error("setting", key, known_keys)
    for key, annotation in (("env", str), ("env_kwargs", dict), ("limits", dict), ("algorithm", str | dict)):
        if key in arguments:
            validate_value(key, arguments[key], annotation)
    if "env_kwargs" in arguments:
        arguments["env_kwargs"] = decode_arguments(arguments["env_kwargs"])
    if "scenarios" in arguments:
        arguments["scenarios"] = decode_scenarios(arguments["scenarios"])
    if "limits" in arguments:
        arguments["limits"] = {
            name: _parse_stored_limit(name, value) for name, value in arguments["limits"].items()
        }
    if isinstance(settings := arguments.get("algorithm"), dict):
        arguments["algorithm"] = dataclasses.replace(
            resolve_algorithm(settings.pop("name", "cpo")), **settings
        )
    return arguments


def _parse_stored_limit(name: str, value: object) -> Limit:
    if isinstance(value, dict) and "value" not in value:
        raise BadInput(f"The limit {name!r} needs a `value`.")
    return Limit(**value) if isinstance(value, dict) else parse_limit(f"{name}={value}")[1]


def _to_table(config: RunConfig | AlgorithmConfig | Limit) -> Document:
    """TOML has no null, so a field that is None is omitted."""
    return {name: value for name, value in dataclasses.asdict(config).items() if value is not None}


def get_file_path(env: str) -> str | None:
    """The path in `file.py:name`, or None for an id."""
    path = env.rpartition(":")[0]
    return path if path.endswith(".py") else None


def make_env_path_absolute(env: str) -> str:
    path = get_file_path(env)
    return f"{Path(path).expanduser().resolve()}{env.removeprefix(path)}" if path else env
