"""The fingerprint by which a certificate identifies a policy."""

from surefoot.api.code_fingerprint import get_code_fingerprint
from surefoot.policies.base import Policy
from surefoot.policies.controller_policy import unwrap_controller


def get_policy_fingerprint(policy: object) -> str:
    """Return the SHA-256 of a policy's file, or the digest of a controller's code and state."""
    policy = unwrap_controller(policy)
    return policy.sha256 if isinstance(policy, Policy) else get_code_fingerprint(policy).digest
