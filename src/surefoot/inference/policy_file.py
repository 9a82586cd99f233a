"""The schema of a policy file: a safetensors container with a JSON description.

| Policy  | Description                 | Arrays                                                         |
|---------|-----------------------------|----------------------------------------------------------------|
| Network | `"blueprint"`: `PolicySpec` | `network.KEY` per weight array, `scaling.mean`, `scaling.gain` |
| Mixture | `"mixture"`: `MixtureSpec`  | `component.INDEX`: a table, or the bytes of a network's file   |

`policy_sha256` is the SHA-256 of the file, so the keys and the order of the fields are part of the format.
Each key is declared with `name=`, apart from the field's name. A new field needs a default, which is omitted.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
import numpy as np

from surefoot.core import tensor_file
from surefoot.core.action_spec import ActionSpec
from surefoot.core.migrations import Document
from surefoot.core.observation_spec import ObservationSpec

if TYPE_CHECKING:
    from jaxtyping import Float

_NETWORK_SPEC_KEY = "blueprint"
_MIXTURE_SPEC_KEY = "mixture"
_WEIGHT_KEY_PREFIX = "network."
_MEAN_KEY = "scaling.mean"
_INVERSE_STD_KEY = "scaling.gain"
_COMPONENT_KEY_PREFIX = "component."

ComponentKind = Literal["uniform", "table", "network", "greedy", "function", "controller"]


class NetworkFingerprint(msgspec.Struct, frozen=True):
    """The outputs of a user's network for fixed inputs and weights."""

    weight_count: int = msgspec.field(name="weight_count")
    outputs: tuple[float, ...] = msgspec.field(name="outputs")


class PolicySpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The architecture of a network policy.

    Attributes:
        observations: The observation space.
        actions: The action space.
        hidden_sizes: The widths of the built-in network's hidden layers, or None for a user's network.
        initial_noise: The initial standard deviation of continuous actions, in encoded coordinates.
        seed: The seed of the initial weights.
        network_fingerprint: Identifies a user's network, whose code is not stored.
        deterministic: Whether the policy selects the mode of its distribution.
        history: The number of recent observations and actions that the network receives; 0 without memory.
        recurrent_size: The size of the GRU's hidden state, or 0 for a feedforward network.
    """

    untraced_attributes = ("seed",)

    observations: ObservationSpec = msgspec.field(name="observations")
    actions: ActionSpec = msgspec.field(name="actions")
    hidden_sizes: tuple[int, ...] | None = msgspec.field(name="hidden_sizes")
    initial_noise: float = msgspec.field(name="initial_noise")
    seed: int = msgspec.field(name="seed")
    network_fingerprint: NetworkFingerprint | None = msgspec.field(name="network_fingerprint", default=None)
    deterministic: bool = msgspec.field(name="deterministic", default=False)
    history: int = msgspec.field(name="history", default=0)
    recurrent_size: int = msgspec.field(name="recurrent_size", default=0)


class MixtureSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The spaces of a mixture, the kind and weight of each component, and whether it selects its mode."""

    observations: ObservationSpec = msgspec.field(name="observations")
    actions: ActionSpec = msgspec.field(name="actions")
    kinds: list[ComponentKind] = msgspec.field(name="kinds")
    weights: list[float] = msgspec.field(name="weights")
    deterministic: bool = msgspec.field(name="deterministic", default=False)


class StoredNetwork(NamedTuple):
    """A network policy. `weights` is keyed by the path of each array in the network."""

    spec: PolicySpec
    weights: dict[str, np.ndarray]
    observation_mean: Float[np.ndarray, " D"]
    observation_inverse_std: Float[np.ndarray, " D"]


#: Action probabilities (states, joint actions), a network, or None for a kind that stores no array.
type StoredComponent = np.ndarray | StoredNetwork | None


class StoredMixture(NamedTuple):
    """A mixture, with one component for each of `spec.kinds`."""

    spec: MixtureSpec
    components: list[StoredComponent]


def encode_policy_file(policy: StoredNetwork | StoredMixture) -> bytes:
    if isinstance(policy, StoredNetwork):
        arrays = {_WEIGHT_KEY_PREFIX + key: array for key, array in policy.weights.items()}
        arrays |= {_MEAN_KEY: policy.observation_mean, _INVERSE_STD_KEY: policy.observation_inverse_std}
        return tensor_file.encode_tensor_file("policy", arrays, {_NETWORK_SPEC_KEY: policy.spec})
    arrays = {
        f"{_COMPONENT_KEY_PREFIX}{index}": _encode_component(component)
        for index, component in enumerate(policy.components)
        if component is not None
    }
    return tensor_file.encode_tensor_file("policy", arrays, {_MIXTURE_SPEC_KEY: policy.spec})


def decode_policy_file(data: bytes) -> StoredNetwork | StoredMixture:
    """Parse a policy file. Raises `BadInput` if it is damaged or has another format version."""
    with tensor_file.decode_tensor_file("policy", data) as (arrays, description):
        if _MIXTURE_SPEC_KEY not in description:
            return _to_network(arrays, description)
        spec = msgspec.convert(description[_MIXTURE_SPEC_KEY], MixtureSpec)
        components = [_decode_component(arrays, index, kind) for index, kind in enumerate(spec.kinds)]
        return StoredMixture(spec, components)


def _to_network(arrays: dict[str, np.ndarray], description: Document) -> StoredNetwork:
    spec = msgspec.convert(description[_NETWORK_SPEC_KEY], PolicySpec)
    mean, inverse_std = arrays.pop(_MEAN_KEY), arrays.pop(_INVERSE_STD_KEY)
    weights = {key.removeprefix(_WEIGHT_KEY_PREFIX): array for key, array in arrays.items()}
    return StoredNetwork(spec, weights, observation_mean=mean, observation_inverse_std=inverse_std)


def _encode_component(component: np.ndarray | StoredNetwork) -> np.ndarray:
    if isinstance(component, StoredNetwork):
        return np.frombuffer(encode_policy_file(component), np.uint8)
    return component


def _decode_component(arrays: dict[str, np.ndarray], index: int, kind: ComponentKind) -> StoredComponent:
    if kind in ("uniform", "function", "controller"):
        return None
    array = arrays[f"{_COMPONENT_KEY_PREFIX}{index}"]
    if kind == "table":
        return array
    with tensor_file.decode_tensor_file("policy", array.tobytes()) as (network_arrays, description):
        return _to_network(network_arrays, description)
