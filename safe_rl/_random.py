"""Independent random streams from one seed."""

import zlib

import numpy as np

from safe_rl import _checks

_BLOCK = 1 << 13  # values that stay in the processor's cache through all the rounds of `mix`


def resolve(seed: int | None) -> int:
    """Return the seed as a Python int, or a new random seed for None."""
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    return _checks.count("seed", seed, least=0)


def derive(seed: int, purpose: str, index: int = 0) -> int:
    """Return a 62-bit seed that is unrelated to those of other seeds, purposes and indices.

    `purpose` is a label such as "actions". Rewording a label changes the results of seeded runs.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), index))
    return int(sequence.generate_state(1, np.uint64)[0]) >> 2


def mix(values: np.ndarray) -> np.ndarray:
    """Return a one-to-one hash of uint64 values. The steps and constants are SplitMix64's."""
    z = np.asarray(values + np.uint64(0x9E3779B97F4A7C15))
    flat = z.ravel("K")
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        block ^= block >> np.uint64(30)
        block *= np.uint64(0xBF58476D1CE4E5B9)
        block ^= block >> np.uint64(27)
        block *= np.uint64(0x94D049BB133111EB)
        block ^= block >> np.uint64(31)
    return z
