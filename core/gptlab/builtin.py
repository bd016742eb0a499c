"""GPT-2's own parts, offered through the same hook as any plugin's."""

from gptlab.hooks import hookimpl
from gptlab.model.attention import Attention
from gptlab.model.block import Block
from gptlab.model.layers import FeedForward, layer_norm
from gptlab.model.position import LearnedPosition
from gptlab.registry import Variant
from gptlab.training.optimizers import adamw
from gptlab.training.schedules import cosine


@hookimpl
def gptlab_variants() -> list[Variant]:
    return [
        Variant("norm", "layernorm", layer_norm),
        Variant("ffn", "gelu", FeedForward),
        Variant("pos", "learned", LearnedPosition),
        Variant("attn", "mha", Attention),
        Variant("block", "prenorm", Block),
        Variant("optimizer", "adamw", adamw),
        Variant("schedule", "cosine", cosine),
    ]
