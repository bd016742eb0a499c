"""Grouped-query attention: several query heads share one key and value head."""

from dataclasses import dataclass

from gptlab import Attention, GptlabError, Spec, Variant, hookimpl, option


def _largest_divisor_below(heads: int) -> int:
    """Return the largest divisor of `heads` that is smaller than it, or 1."""
    return max((count for count in range(1, heads) if heads % count == 0), default=1)


@dataclass(frozen=True)
class Options:
    kv_heads: int | None = option(
        None,
        "Key and value heads; the largest divisor of --heads below their number.",
        above=0,
        derive=lambda model: _largest_divisor_below(model.heads),
    )


def grouped_query_attention(spec: Spec, options: Options) -> Attention:
    """Query head i reads K/V head i // (heads / kv_heads). Ainslie et al., arXiv 2305.13245."""
    kv_heads = options.kv_heads or _largest_divisor_below(spec.heads)
    if spec.heads % kv_heads:
        raise GptlabError(
            f"--heads {spec.heads} is not divisible by --gqa-kv-heads {kv_heads}. "
            "Each K/V head serves an equal group of query heads; change one of them."
        )
    return Attention(spec, kv_heads)


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [Variant("attn", "gqa", grouped_query_attention, Options)]
