"""Parsers for the values of command-line options."""

import dataclasses
import itertools
import re
import tomllib
from decimal import Decimal
from typing import Any

from surefoot.constraints.limit import Limit, Limits, choose_limit_name, parse_limit
from surefoot.constraints.scenarios import Scenarios
from surefoot.core.errors import BadInput

#: The settings that accept a count such as 10M.
COUNT_SETTINGS = ("steps", "batch_size", "evaluation_steps")
COUNT_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
#: In a list, a three-digit value more than this many times its predecessor may be a thousands group.
MAX_LIST_RATIO = 20


def parse_count(name: str, text: str) -> int:
    """Parse `10M`, `2.5k`, `1e6`, `1_000_000` or `1,000,000`."""
    normalized = re.sub(r"[_,](?=\d{3}(\D|$))", "", text.strip().lower())
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d{1,2})?) ?([kmbg]?)", normalized)
    if not match or (count := Decimal(match[1]) * COUNT_MULTIPLIERS[match[2]]) != int(count):
        raise BadInput(f"Cannot read {name}={text!r}. Write a whole number, such as 500000, 500k or 10M.")
    return int(count)


def parse_assignments(texts: list[str]) -> dict[str, Any]:
    """Parse `NAME=VALUE` options. A value that is not valid TOML is a string."""
    values = {}
    for text in texts:
        name, separator, value = text.partition("=")
        if not separator:
            raise BadInput(f"Cannot read {text!r}. Write NAME=VALUE.")
        try:
            # Accept True, False and .5, which are not TOML. The string "False" would be truthy.
            literal = (
                value.lower() if value in ("True", "False") else re.sub(r"^(-?)\.(?=\d)", r"\g<1>0.", value)
            )
            values[name.strip()] = tomllib.loads(f"value = {literal}")["value"]
        except tomllib.TOMLDecodeError:
            values[name.strip()] = value
    return values


def parse_labels(texts: list[str]) -> dict[str, str]:
    """Parse `NAME=TEXT` options, whose values stay text."""
    labels = {}
    for text in texts:
        name, separator, label = text.partition("=")
        if not separator:
            raise BadInput(f"Cannot read the label {text!r}. Write NAME=TEXT.")
        labels[name] = label
    return labels


def parse_env_kwargs(texts: list[str] | None, *, discard_stored: bool) -> dict[str, Any] | None:
    if texts and discard_stored:
        raise BadInput("--env-kwarg and --no-env-kwargs contradict each other.")
    return parse_assignments(texts or []) if texts or discard_stored else None


def parse_scenarios(texts: list[str] | None, *, discard_stored: bool = False) -> Scenarios | None:
    """Parse `--scenario` options, such as `hot:feed=352,fouled=true`. A repeated name adds arguments."""
    if texts and discard_stored:
        raise BadInput("--scenario and --no-scenarios contradict each other.")
    scenarios: Scenarios = {}
    for text in texts or []:
        name, _, arguments = text.partition(":")
        if "=" in name:
            raise BadInput(
                f"Cannot read the scenario {text!r}. Write NAME or NAME:ARGUMENT=VALUE, as in hot:feed=352."
            )
        scenarios.setdefault(name.strip(), {}).update(parse_assignments(_split_assignments(arguments)))
    return scenarios if texts or discard_stored else None


def _split_assignments(text: str) -> list[str]:
    """Split `a=1,b={x=1,y=2}` at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""\"[^"]*"|'[^']*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts if text else []


def parse_limits(texts: list[str]) -> Limits:
    """Parse `--limit` options. A cost's second limit has its kind in its name, as in `heat/step`."""
    limits: Limits = {}
    for cost, limit in map(parse_limit, texts):
        if any(other.cost == cost and other.has_same_kind(limit) for other in limits.values()):
            raise BadInput(f"{cost!r} is given two limits of the kind {limit.kind!r}.")
        named = dataclasses.replace(limit, cost=cost)
        limits[choose_limit_name(cost, named, limits)] = named
    return limits


def parse_limit_options(texts: list[str] | None, *, no_limits: bool) -> Limits | None:
    """Return None if neither `--limit` nor `--no-limits` is given, which selects the default limits."""
    if texts and no_limits:
        raise BadInput("--limit and --no-limits contradict each other.")
    return parse_limits(texts or []) if texts or no_limits else None


def split_values(option: str, text: str) -> list[str]:
    """Split a list at its commas, unless they could be the thousands separators of a number.

    `25,100` is a list. `1,000` has a group with a leading zero, and `2,500` one far above its predecessor.
    """
    parts = text.split(",")
    for previous, group in itertools.pairwise(parts):
        if not (re.fullmatch(r"[+-]?\d{1,3}", previous.strip()) and re.fullmatch(r"\d{3}(\.\d*)?", group)):
            continue
        if group.startswith("0") or 0 < MAX_LIST_RATIO * abs(int(previous)) < float(group):
            raise BadInput(
                f"{option} {text!r} is ambiguous: '{previous},{group}' could be one number or two. Write "
                f"{previous}{group} for one, or '{previous}, {float(group):g}' with a space for two."
            )
    return parts


def parse_limit_lists(texts: list[str]) -> dict[str, list[Limit]]:
    """Parse `cost=10,25,50`. A kind or a range after the last value is the default for the other values."""
    groups = [_expand_limit_list(text) for text in texts]
    names = parse_limits([group[0] for group in groups])
    return {
        name: [limit for text in group for limit in parse_limits([text]).values()]
        for name, group in zip(names, groups, strict=True)
    }


def _expand_limit_list(text: str) -> list[str]:
    """Expand `cost=1,2/step` to `cost=1/step` and `cost=2/step`."""
    name, _, values = text.rpartition("=")
    split_values(f"--limit {name}", re.sub(r"[/:][^,]*$", "", values))  # rejects an ambiguous list
    parts = [part.partition(":") for part in values.split(",")]
    entries = [(*head.partition("/")[::2], colon + bounds) for head, colon, bounds in parts]
    _, default_kind, default_bounds = entries[-1]
    return [
        f"{name}={value}/{kind or default_kind}".removesuffix("/") + (bounds or default_bounds)
        for value, kind, bounds in entries
    ]


def parse_setting_lists(texts: list[str]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Parse `max_kl=0.01,0.02`. Return the settings that have one value, and those that have several."""
    settings: dict[str, list[Any]] = {}
    for text in texts:
        name, separator, values = text.partition("=")
        if "[" in values:
            parts = values.replace("],[", "]\n[").split("\n")
        else:
            parts = split_values(f"--set {name}", values)
        settings[name.strip()] = [parse_assignments([name + separator + x])[name.strip()] for x in parts]
    for name in settings.keys() & COUNT_SETTINGS:
        settings[name] = [parse_count(name, str(value)) for value in settings[name]]
    fixed = {name: values[0] for name, values in settings.items() if len(values) == 1}
    return fixed, {name: values for name, values in settings.items() if len(values) > 1}


def parse_seeds(text: str) -> int | list[int]:
    """Parse a number of seeds, or a list of seeds if `text` has a comma."""
    seeds = [parse_count("seeds", part) for part in split_values("--seeds", text) if part]
    return seeds if "," in text or not seeds else seeds[0]
