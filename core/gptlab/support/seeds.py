"""Keyed randomness: a draw depends on what it is for, never on what was drawn before it."""

import hashlib

import torch


def seed_for(*key: object) -> int:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator_for(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*key))
