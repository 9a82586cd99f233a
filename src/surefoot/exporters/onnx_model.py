"""The ONNX model of a policy. It is traced from the code that `Policy.act` runs, so the two agree."""

from typing import NamedTuple

import numpy as np
import onnx
from jaxtyping import Array
from numpy.typing import DTypeLike
from onnx import helper

from surefoot.core.action_spec import ActionSpec
from surefoot.core.errors import BadInput
from surefoot.core.observation_spec import ObservationLeafSpec
from surefoot.exporters.graph_builder import GraphBuilder, Tensor
from surefoot.exporters.jaxpr_to_onnx import translate_function
from surefoot.exporters.policy_step import StepInputs, compute_step, get_mask_shape
from surefoot.policies.base import Policy

OPSET_VERSION, IR_VERSION = 18, 8


class TensorSpec(NamedTuple):
    """An input or output of the model. `shape` excludes the batch axis."""

    name: str
    shape: tuple[int, ...]
    dtype: DTypeLike

    def to_value_info(self) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        return helper.make_tensor_value_info(self.name, element_type, ["batch", *self.shape])


def serialize_policy(
    policy: Policy, *, takes_mask: bool, output_names: list[str], metadata: dict[str, str]
) -> bytes:
    """Return the serialized model. It has one input for each leaf of the observation space.

    It has the input `noise` unless `policy` is deterministic. A policy with memory has the input `memory`,
    and the output `next_memory`, which follows the first of `output_names`.

    Args:
        policy: The policy to trace.
        takes_mask: Whether to add the input `mask`.
        output_names: "action", "deterministic_action" (the action with zero noise), or both. For a
            Dict or Tuple, each is the prefix of one output for each leaf.
        metadata: The model's metadata properties.
    """
    graph = GraphBuilder(_get_input_name(policy.observations.leaves[0]))
    inputs, packed_obs = _add_observation_inputs(graph, policy)
    arguments = {"obs": packed_obs}
    if not policy.deterministic:
        inputs.append(TensorSpec("noise", (policy.noise_size,), np.float32))
        arguments["noise"] = Tensor("noise", (1, policy.noise_size), np.float32)
    if takes_mask:
        inputs.append(TensorSpec("mask", mask_shape := get_mask_shape(policy.actions), np.int8))
        flat_mask = graph.cast(graph.reshape("mask", [-1]), np.int32)
        arguments["mask"] = Tensor(flat_mask, (1, *mask_shape), np.int32)
    if policy.has_memory:
        inputs.append(TensorSpec("memory", (policy.memory_size,), np.float32))
        arguments["memory"] = Tensor("memory", (1, policy.memory_size), np.float32)

    def compute_outputs(*arrays: Array) -> tuple[list[Array], Array | None]:
        sampled = StepInputs(**dict(zip(arguments, arrays, strict=True)))
        steps = [
            compute_step(policy, sampled if name == "action" else sampled._replace(noise=None))
            for name in output_names
        ]
        return [action for action, _ in steps], steps[0][1]

    results = translate_function(graph, compute_outputs, *arguments.values())
    outputs = [
        output
        for name, action in zip(output_names, results, strict=False)
        for output in _add_action_outputs(graph, policy.actions, name, action)
    ]
    if policy.has_memory:
        outputs.append(TensorSpec("next_memory", (policy.memory_size,), np.float32))
        graph.reshape(results[-1], (policy.memory_size,), output_name="next_memory")
    if len({spec.name for spec in inputs + outputs}) < len(inputs + outputs):
        raise BadInput(f"Two keys of a space give one ONNX name: {[spec.name for spec in inputs + outputs]}.")
    model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            name="policy",
            inputs=[spec.to_value_info() for spec in inputs],
            outputs=[spec.to_value_info() for spec in outputs],
            initializer=graph.initializers,
        ),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="surefoot",
    )
    helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def _add_action_outputs(
    graph: GraphBuilder, actions: ActionSpec, name: str, action: Tensor
) -> list[TensorSpec]:
    # Clip again in float64, for bounds that float32 cannot represent exactly.
    clipped = graph.add_node("Max", graph.cast(action, np.float64), np.array(actions.low))
    clipped = graph.add_node("Min", clipped, np.array(actions.high))
    outputs = []
    for path, spec, columns in actions.leaves:
        outputs.append(TensorSpec(".".join([name, *map(str, path.keys)]), spec.shape, spec.dtype))
        values = graph.gather(clipped, actions.size, np.arange(actions.size)[columns])
        graph.reshape(graph.cast(values, spec.dtype), spec.shape, output_name=outputs[-1].name)
    return outputs


def _get_input_name(leaf: ObservationLeafSpec) -> str:
    return ".".join(["obs", *map(str, leaf.path)])


def _add_observation_inputs(graph: GraphBuilder, policy: Policy) -> tuple[list[TensorSpec], Tensor]:
    """Return the observation's inputs, and their concatenation as `ObservationSpec.pack` computes it."""
    inputs, flat_leaves = [], []
    for leaf in policy.observations.leaves:
        name = _get_input_name(leaf)
        inputs.append(TensorSpec(name, leaf.shape, leaf.dtype))
        flat = graph.reshape(name, [leaf.size])
        if leaf.origin:  # subtract it in float64, as float32 would lose a large value's low-order digits
            flat = graph.add_node("Sub", graph.cast(flat, np.float64), np.array(leaf.origin))
        flat_leaves.append(graph.cast(flat, np.float32))
    packed = graph.add_node("Concat", *flat_leaves, axis=1)
    return inputs, Tensor(packed, (1, policy.observations.size), np.float32)
