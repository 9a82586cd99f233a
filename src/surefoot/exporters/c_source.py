"""A policy as one C99 file. The computation is traced from the code that `Policy.act` runs."""

import re
import textwrap
from collections.abc import Sequence

import jax.numpy as jnp
import jinja2
import numpy as np
from jaxtyping import Array, Bool, Float

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationSpec
from surefoot.exporters.c_generator import CodeGenerator, format_array
from surefoot.exporters.c_graph import Input
from surefoot.exporters.jaxpr_to_c import translate_function
from surefoot.exporters.policy_step import StepInputs, compute_step, get_mask_shape
from surefoot.policies.base import Policy

#: A `float` holds every integer up to this magnitude.
MAX_EXACT_INTEGER = 2**24
_COMMENT_WIDTH = 105
#: The header lists the bounds of at most this many elements of one part.
_MAX_LISTED_ELEMENTS = 12


def generate_source(
    policy: Policy,
    *,
    takes_mask: bool,
    allows_null_noise: bool,
    summary: Sequence[str],
    metadata: dict[str, str],
) -> bytes:
    """Return the contents of the C file.

    Args:
        policy: The policy to trace.
        takes_mask: Whether `policy_act` has the parameter `mask`.
        allows_null_noise: Whether a null `noise` selects the deterministic action, instead of being an error.
        summary: The first lines of the header. They may hold any text.
        metadata: Further entries of the header, one line each. They may hold any text.
    """
    actions, observations = policy.actions, policy.observations
    discrete_bounds = (*actions.low[actions.continuous_size :], *actions.high[actions.continuous_size :])
    if any(abs(bound) > MAX_EXACT_INTEGER for bound in discrete_bounds):
        raise BadInput(
            f"A C float cannot hold discrete actions beyond {MAX_EXACT_INTEGER:,}. Export to ONNX."
        )
    arguments = _create_arguments(policy, takes_mask=takes_mask, allows_null_noise=allows_null_noise)
    generator, result_names = _generate_body(policy, arguments)
    origins = np.concatenate([leaf.origin or np.zeros(leaf.size) for leaf in observations.leaves])
    has_large_origin = any(
        leaf.origin and (leaf.kind == "real" or max(map(abs, leaf.origin)) > MAX_EXACT_INTEGER / 2)
        for leaf in observations.leaves
    )
    workspace_size = generator.workspace_size + (len(origins) if origins.any() else 0)
    source = _load_template().render(
        summary=[row for line in summary for row in _wrap_line(line)],
        metadata=metadata,
        observation_layout=_describe_observations(observations),
        action_layout=_describe_actions(actions),
        sizes={name: argument.size for name, argument in arguments.items()} | {"action": actions.size},
        normal_count=policy.noise_size if actions.is_continuous else actions.continuous_size,
        has_binary_mask=actions.space == "multi_binary",
        allows_null_noise=allows_null_noise,
        origins=origins.any() and format_array("double", "policy_origin", list(map(repr, origins.tolist()))),
        has_double_entry=has_large_origin,
        workspace_bytes=np.dtype(np.float32).itemsize * workspace_size,
        constants=generator.constants,
        body="\n".join(generator.statements),
        result_names=result_names,
    )
    return source.encode()


def _create_arguments(policy: Policy, *, takes_mask: bool, allows_null_noise: bool) -> dict[str, Input]:
    """Return the C function's inputs, by their names in `StepInputs`."""
    arguments = {"obs": Input((1, policy.observations.size), (), "observation[{0}]")}
    if takes_mask:
        arguments["mask"] = Input((1, *get_mask_shape(policy.actions)), (), "(float)mask[{0}]")
    if not policy.deterministic:
        template = "(noise ? noise[{0}] : 0.0f)" if allows_null_noise else "noise[{0}]"
        arguments["noise"] = Input((1, policy.noise_size), (), template)
    if policy.has_memory:
        arguments["memory"] = Input((1, policy.memory_size), (), "state->memory[{0}]")
    return arguments


def _generate_body(policy: Policy, arguments: dict[str, Input]) -> tuple[CodeGenerator, list[str]]:
    """Return the checks and the computation, and the names of the arrays of the action and any memory."""
    actions = policy.actions

    def compute_outputs(*arrays: Array) -> tuple[list[Array], Array, Array | None]:
        inputs = StepInputs(**dict(zip(arguments, arrays, strict=True)))
        action, memory = compute_step(policy, inputs)
        checks = [policy.observations.is_valid(inputs.obs, jnp).all()]
        if inputs.mask is not None:
            checks.append(_has_valid_action(actions, actions.parse_mask(inputs.mask, jnp)))
        if inputs.noise is not None:
            checks.append(jnp.isfinite(inputs.noise).all())
        results = [action] if memory is None else [action, memory]
        checks.append(jnp.isfinite(jnp.concatenate(results, axis=1, dtype=np.float32)).all())
        return checks, _to_output_order(actions, action), memory

    outputs = translate_function(compute_outputs, list(arguments.values()))
    errors = ["OBSERVATION", *(name.upper() for name in ("mask", "noise") if name in arguments), "RESULT"]
    generator = CodeGenerator(outputs)
    for error, check in zip(errors, outputs, strict=False):
        name = generator.compute(check)
        generator.statements += [f"if ({name}[0] == 0.0f) {{", f"    return POLICY_INVALID_{error};", "}"]
    return generator, [generator.compute(output) for output in outputs[len(errors) :]]


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("surefoot.exporters"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["comment"] = escape_comment
    return environment.get_template("policy.c.jinja")


def escape_comment(text: str) -> str:
    r"""Return `text` as one line that cannot end a C comment, start another or form a trigraph.

    An offending character becomes its JSON escape, such as \u002a, so JSON text keeps its value.
    """
    printable = "".join(x if x.isprintable() else _to_json_escape(x) for x in text)
    return re.sub(r"\*(?=/)|(?<=/)\*|(?<=\?)\?", lambda match: _to_json_escape(match[0]), printable)


def _to_json_escape(character: str) -> str:
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)


def _wrap_line(line: str) -> list[str]:
    indent = " " * (len(line) - len(line.lstrip(" ")) + 2)
    return textwrap.wrap(
        escape_comment(line), _COMMENT_WIDTH, subsequent_indent=indent, break_on_hyphens=False
    ) or [""]


def _has_valid_action(actions: ActionSpec, masks: Bool[Array, "1 C"]) -> Bool[Array, ""]:
    """`ActionSpec.has_valid_action`, with operations that can be traced."""
    counts = np.array(actions.category_counts)[:, None]
    columns = actions.mask_offsets[:, None] + np.minimum(np.arange(counts.max()), counts - 1)
    return masks[:, columns].any(axis=-1).all()


def _to_output_order(actions: ActionSpec, action: Array) -> Float[Array, "1 A"]:
    """Return the action with its parts in the space's order, and within the exact bounds."""
    action, bounds = action.astype(np.float32), np.array([actions.low, actions.high])
    largest = np.finfo(np.float32).max
    low, high = bounds.clip(-largest, largest).astype(np.float32)
    if (low < bounds[0]).any() or (high > bounds[1]).any():  # rounded outwards
        low = np.where(low < bounds[0], np.nextafter(low, largest), low)
        high = np.where(high > bounds[1], np.nextafter(high, -largest), high)
        action = jnp.minimum(jnp.maximum(action, low), high)
    return jnp.concatenate([action[:, columns] for _, _, columns in actions.leaves], axis=1)


def _describe_observations(observations: ObservationSpec) -> list[str]:
    lines = []
    for leaf, columns in zip(observations.leaves, observations.columns, strict=True):
        details = f"shape {leaf.shape}"
        if leaf.category_counts:
            low = np.array(leaf.origin or np.zeros(leaf.size))
            details += f", integers in {_format_bounds(low, low + leaf.category_counts - 1)}"
        lines.append(f"{_format_indices(columns.start, leaf.size)} {leaf.label}: {details}")
    return lines


def _describe_actions(actions: ActionSpec) -> list[str]:
    lines, start = [], 0
    for path, spec, _ in actions.leaves:
        values = "values" if spec.is_continuous and spec.dtype.startswith("float") else "integers"
        details = f"shape {spec.shape}, {values} in {_format_bounds(np.array(spec.low), np.array(spec.high))}"
        lines.append(f"{_format_indices(start, spec.size)} action{path.label}: {details}")
        start += spec.size
    return lines


def _format_indices(start: int, size: int) -> str:
    return f"[{start}]" if size == 1 else f"[{start}..{start + size - 1}]"


def _format_bounds(lows: np.ndarray, highs: np.ndarray) -> str:
    ranges = [f"[{low:.9g}, {high:.9g}]" for low, high in zip(lows, highs, strict=True)]
    if len(set(ranges)) == 1:
        return ranges[0]
    return ", ".join(ranges[:_MAX_LISTED_ELEMENTS]) + ", ..." * (len(ranges) > _MAX_LISTED_ELEMENTS)
