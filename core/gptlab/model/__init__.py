"""GPT-2, assembled from the parts that the registry offers."""

from gptlab.model.attention import Attention, Cache, Context, LearnedPosition, Position
from gptlab.model.build import build_model, build_uninitialised, outline, pieces
from gptlab.model.cost import Cost, cost_of, kv_bytes_per_token
from gptlab.model.fast import chunk_rows, gelu
from gptlab.model.generate import Sampling, stream_text
from gptlab.model.gpt import GPT, Block
from gptlab.model.layers import FeedForward, FusedLinear, layer_norm
from gptlab.model.slots import Extras, Output, Spec, declare, walk
from gptlab.model.transfer import copy_weights
