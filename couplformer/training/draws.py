"""Random numbers as a pure function of (seed, purpose, position), so that nothing has a state to save."""

import random
import zlib

import numpy as np
import torch


def keys(seed: int, purpose: str, positions: np.ndarray) -> np.ndarray:
    """Return one well-mixed uint64 per position. Each purpose has a stream of its own."""
    stream = _scramble(_scramble(np.array([seed], dtype=np.uint64)) + np.uint64(zlib.crc32(purpose.encode())))
    return _scramble(stream + _scramble(positions.astype(np.uint64)))


def uniforms(seed: int, purpose: str, positions: np.ndarray, count: int) -> np.ndarray:
    """Return a (positions, count) array of numbers in [0, 1)."""
    bits = _scramble(keys(seed, purpose, positions)[:, None] + np.arange(count, dtype=np.uint64))
    return (bits >> np.uint64(11)) / 2.0**53


def seed_global_generators(key: int) -> None:
    """Seed all that a user's code may draw from on the host."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)


def _scramble(x: np.ndarray) -> np.ndarray:
    """Mix the bits of each number with SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
