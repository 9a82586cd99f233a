"""From the bytes of a policy file to a `Policy`."""

from typing import TYPE_CHECKING

from surefoot.inference.policy_file import StoredNetwork, decode_policy_file
from surefoot.policies.base import Policy
from surefoot.policies.neural import NetworkFactory, NetworkPolicy

if TYPE_CHECKING:
    from surefoot.policies.controllers import PolicyFunction


def decode_policy(
    data: bytes,
    seed: int | None = None,
    network: NetworkFactory | None = None,
    start_policy: PolicyFunction | None = None,
) -> Policy:
    """Return the network, the mixture or the controller in the policy file `data`. See `surefoot.load`."""
    stored = decode_policy_file(data)
    if isinstance(stored, StoredNetwork):
        return NetworkPolicy.from_stored(stored, seed, network)
    # A network loads faster without these.
    from surefoot.policies.controller_policy import ControllerPolicy
    from surefoot.policies.mixture import Mixture

    if "controller" in stored.spec.kinds:
        return ControllerPolicy.from_stored(stored, start_policy)
    return Mixture.from_stored(stored, seed, network, start_policy)
