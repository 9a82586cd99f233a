"""The `[scenarios]` table of `config.toml`: each scenario's arguments, encoded as `env_kwargs` are."""

from surefoot.constraints.scenarios import Scenarios, normalize_scenarios
from surefoot.storage.stored_values import Unstored, decode_arguments, encode_arguments


def encode_scenarios(scenarios: Scenarios) -> Scenarios:
    return {name: encode_arguments(dict(sorted(arguments.items()))) for name, arguments in scenarios.items()}


def decode_scenarios(encoded: object) -> Scenarios:
    return {name: decode_arguments(arguments) for name, arguments in normalize_scenarios(encoded).items()}


def has_unstored_values(scenarios: Scenarios) -> bool:
    return any(value is Unstored.VALUE for arguments in scenarios.values() for value in arguments.values())
