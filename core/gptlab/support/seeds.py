"""Keyed randomness: a random draw depends on a key for its purpose, never on earlier draws."""

import hashlib

import torch


def seed_for(*key: object) -> int:
    """Hash `key`, such as `(seed, "dropout", step)`, to a seed that is equal in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator_for(*key: object) -> torch.Generator:
    """Return a new CPU random generator, seeded with a hash of `key`."""
    return torch.Generator().manual_seed(seed_for(*key))
