"""The hooks that a plugin can implement. GPT-2's own parts are registered through them too."""

import pluggy

from gptlab.config.architecture import Architecture
from gptlab.config.formats import Format
from gptlab.config.registry import Variant
from gptlab.data.sampler import Sampler
from gptlab.events import Listener
from gptlab.model.attention import Attention
from gptlab.model.context import LearnedPosition
from gptlab.model.gpt import Block, Stack
from gptlab.model.head import CrossEntropy
from gptlab.model.init import Init
from gptlab.model.layers import Embedding, FeedForward, Head, layer_norm
from gptlab.model.linear import PlainLinear
from gptlab.plugins.gpt2 import Gpt2
from gptlab.training.optim import adamw, cosine

hookspec = pluggy.HookspecMarker("gptlab")
hookimpl = pluggy.HookimplMarker("gptlab")


class Hooks:
    """The specifications of the plugin hooks, for pluggy."""

    @hookspec
    def gptlab_variants(self) -> list[Variant]:
        """Return the variants that this plugin provides."""
        raise NotImplementedError

    @hookspec
    def gptlab_listeners(self) -> list[Listener]:
        """Return listeners for one run's training events. It is called again for every run."""
        raise NotImplementedError

    @hookspec
    def gptlab_formats(self) -> list[Format]:
        """Return the file formats that this plugin reads."""
        raise NotImplementedError

    @hookspec
    def gptlab_architectures(self) -> list[Architecture]:
        """Return the models of transformers that this plugin's variants make. It is private."""
        raise NotImplementedError


@hookimpl
def gptlab_architectures() -> list[Architecture]:
    return [Gpt2()]


@hookimpl
def gptlab_variants() -> list[Variant]:
    """Return GPT-2's own parts, which are the default variant of each slot."""
    return [
        Variant("norm", "layernorm", layer_norm),
        Variant("ffn", "gelu", FeedForward),
        Variant("pos", "learned", LearnedPosition),
        Variant("attn", "mha", Attention),
        Variant("block", "prenorm", Block),
        Variant("embed", "plain", Embedding),
        Variant("stack", "sequential", Stack),
        Variant("lm-head", "linear", Head),
        Variant("linear", "plain", PlainLinear),
        Variant("loss", "cross-entropy", CrossEntropy),
        Variant("init", "gpt2", Init),
        Variant("optimizer", "adamw", adamw),
        Variant("schedule", "cosine", cosine),
        Variant("sampler", "shuffled", Sampler),
    ]
