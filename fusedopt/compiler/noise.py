"""Noise without state: a hash of the seed, the tensor, its count, a stream's name and the element's index."""

import hashlib

import numpy as np

from ..language.values import Value
from .elementary import standard_normal

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio
SPLITMIX = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
# A shift and an odd multiplier for each round: MurmurHash3's two, then a prime near 2**32 over the golden ratio.
ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (15, 0x9E3779B1))
DITHER_GROUP = 32  # neighbours whose dithers come from one hash
PLACES = (0x2C1B3C6E, 0x297A2D39, 0x0B5297A5)  # they make an odd multiplier for each place in a group


def _mix(x: Value) -> Value:
    x = (x ^ (x >> 30)) * SPLITMIX[0]
    x = (x ^ (x >> 27)) * SPLITMIX[1]
    return x ^ (x >> 31)


class Noise:
    """`key` and `count` are uint64 scalars; `index` and `high` are the halves of each element's logical index."""

    def __init__(self, key: Value, count: Value, index: Value, high: Value | None) -> None:
        self._step = _mix(_mix(key) + count * GOLDEN)
        self._index = index
        self._high = high
        self._dithers = 0

    def uniform(self, stream: str, dtype: str) -> Value:
        """In [0, 1)."""
        digits = np.finfo(dtype).nmant + 1
        return self._integer(f"uniform {stream}", digits, dtype) * 2.0**-digits

    def normal(self, stream: str, dtype: str) -> Value:
        digits = np.finfo(dtype).nmant
        return standard_normal((self._integer(f"normal {stream}", digits, dtype) + 0.5) * 2.0**-digits)

    def dither(self) -> Value:
        """16 fresh random bits, as uint32.

        Rounding is in the hottest loops, so a group of neighbours shares one hash, which each multiplies by an odd
        number of its own. The step's keys alone make an element's dithers uniform, and independent of each other and
        over time.
        """
        index, number = self._index, self._dithers
        self._dithers += 1
        shared = self._round(index >> DITHER_GROUP.bit_length() - 1, *ROUNDS[0], "dither")
        # In two parts, so that the first is still a constant in a vector of half a group.
        half = DITHER_GROUP // 2
        odd = ((index & half - 1) * PLACES[0] ^ PLACES[1]) ^ (index & half) * PLACES[2]
        return (self._round(shared, *ROUNDS[1], f"dither {number}") * odd) >> 16

    def _round(self, x: Value, shift: int, multiplier: int, name: str) -> Value:
        """A key that enters between multiplications makes another sequence, not the same one in another order."""
        digest = hashlib.blake2b(ascii(name).encode(), digest_size=8).digest()
        key = _mix(self._step + int.from_bytes(digest, "little")).to("uint32")
        if self._high is not None:
            key = key + self._high * multiplier
        return (x ^ (x >> shift) ^ key) * multiplier

    def _word(self, stream: str) -> Value:
        x = self._index
        for number, (shift, multiplier) in enumerate(ROUNDS):
            x = self._round(x, shift, multiplier, f"{number} {stream}")
        return x ^ (x >> 16)

    def _integer(self, stream: str, digits: int, dtype: str) -> Value:
        """A random whole number below 2**digits, as a float."""
        word = self._word(stream)
        if digits <= 32:
            return (word >> (32 - digits)).to(dtype)
        return word.to(dtype) * 2.0 ** (digits - 32) + self._integer(f"low {stream}", digits - 32, dtype)
