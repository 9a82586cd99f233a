"""Reading, restoring and seeding the random generators of NumPy and of the standard library, in place."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from surefoot.core.object_graph import RandomGenerator

# A Mersenne Twister that has just been seeded is at the end of a block of this many words.
_MERSENNE_TWISTER_WORDS = 624


def get_global_generators() -> list[RandomGenerator]:
    """Return the generators behind the functions of `numpy.random` and of `random`."""
    return [np.random.random.__self__, random.random.__self__]  # type: ignore[attr-defined]


def seed_generators(generators: Sequence[RandomGenerator], seed: int) -> None:
    """Give each generator its own stream, which depends on `seed` and on its index alone."""
    for index, generator in enumerate(generators):
        sequence = np.random.SeedSequence(seed, spawn_key=(index,))
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(sequence).state
        else:
            generator.seed(int(sequence.generate_state(1)[0]))


def encode_state(generator: RandomGenerator) -> bytes:
    """Return bytes that are equal for generators in the same state."""
    return pickle.dumps(_get_state(generator))


def has_drawn(generator: RandomGenerator) -> bool:
    """Return True if `generator` has moved on from the state in which its seed put it."""
    if isinstance(generator, np.random.Generator):
        bit_generator: Any = generator.bit_generator
        return encode_state(generator) != encode_state(
            np.random.Generator(type(bit_generator)(bit_generator.seed_seq))
        )
    state = _get_state(generator)
    position = state["state"].get("pos") if isinstance(generator, np.random.RandomState) else state[1][-1]
    return bool(position != _MERSENNE_TWISTER_WORDS)


@contextlib.contextmanager
def preserve_states(generators: Sequence[RandomGenerator]) -> Iterator[None]:
    """Restore the state of each generator when the block exits."""
    states = [_get_state(generator) for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, np.random.RandomState):
                generator.set_state(state)
            else:
                generator.setstate(state)


def _get_state(generator: RandomGenerator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.get_state(legacy=False)
        if isinstance(generator, np.random.RandomState)
        else generator.getstate()
    )
