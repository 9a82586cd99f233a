"""From the settings `history` and `recurrent` to the memory of a network."""

import msgspec

from surefoot.inference.policy_file import PolicySpec

#: The size of a recurrent policy's hidden state.
RECURRENT_SIZE = 32
#: A recurrent policy also receives the latest change of the observation and the latest actions, unless
#: `history` says otherwise. The GRU would otherwise have to learn a finite difference first.
RECURRENT_HISTORY = 2


def add_memory(spec: PolicySpec, history: int | None, recurrent: bool) -> PolicySpec:
    """Return `spec` with the memory that the settings request. It keeps any that they leave unset."""
    return msgspec.structs.replace(
        spec,
        history=history or spec.history or RECURRENT_HISTORY * recurrent,
        recurrent_size=spec.recurrent_size or RECURRENT_SIZE * recurrent,
    )
