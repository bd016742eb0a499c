"""The peak speed that NVIDIA rates each of its common cards at, which published MFUs divide by.

The figures are for dense matrix products that accumulate in fp32. They are NVIDIA's, as quoted by
the MFU tables of llm.c, Lightning, torchtitan and nanochat.
"""

import re
from typing import NamedTuple

import torch

from gptlab.training.machine import Machine


class _Teraflops(NamedTuple):
    """A card's rated TFLOP/s in each precision, or None where no figure is known."""

    bf16: float | None
    fp16: float | None
    tf32: float | None = None
    fp32: float | None = None


_CARDS = {
    r"GB200": _Teraflops(2500, 2500),
    r"B200": _Teraflops(2250, 2250),
    r"H[12]00 NVL": _Teraflops(835, 835),
    r"H100 \d+GB HBM3|H200": _Teraflops(989.4, 989.4, 494.7, 66.9),
    r"H100 PCIe": _Teraflops(756, 756, 378, 51.2),
    r"A100[- ](SXM4-\d+GB|PCIE-\d+GB|\d+GB PCIe)": _Teraflops(312, 312, 156, 19.5),
    r"A40": _Teraflops(149.7, 149.7, 74.8, 37.4),
    r"A10": _Teraflops(125, 125, 62.5, 31.2),
    r"L40S": _Teraflops(362, 362),
    r"L40": _Teraflops(181, 181, 90.5, 90.5),
    r"L4": _Teraflops(121, 121, 60, 30.3),
    r"T4": _Teraflops(None, 65, fp32=8.1),
    r"V100-SXM2-\d+GB": _Teraflops(None, 125, fp32=15.7),
    r"V100-PCIE-\d+GB": _Teraflops(None, 112, fp32=14),
    r"GeForce RTX 4090": _Teraflops(165.2, 165.2, 82.6, 82.6),
    r"GeForce RTX 4080": _Teraflops(97.5, 97.5, 48.7, 48.7),
    r"GeForce RTX 3090": _Teraflops(71.2, 71.2, 35.6, 35.6),
}
"""Rated speeds by a card's whole CUDA name, so that a laptop's chip or a MIG slice has none."""


def card_name(machine: Machine) -> str | None:
    """Return the name of the machine's CUDA card, or None for any other device."""
    return torch.cuda.get_device_name(machine.device) if machine.device.type == "cuda" else None


def rated_flops(card: str, precision: str) -> float | None:
    """Return the card's rated FLOP/s in `precision`, or None if that is not known."""
    name = re.sub(r"^(NVIDIA|Tesla) ", "", card)
    rated = next((each for pattern, each in _CARDS.items() if re.fullmatch(pattern, name)), None)
    if rated is None:
        return None
    teraflops: float | None = getattr(rated, precision)
    is_tf32 = precision == "fp32" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if is_tf32 and rated.bf16:  # older cards have neither, and ignore torch's switch
        teraflops = rated.tf32
    return teraflops and teraflops * 1e12
