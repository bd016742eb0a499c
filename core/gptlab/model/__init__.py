"""GPT-2, assembled from the parts that the registry offers."""

from gptlab.model.build import build_meta_model
from gptlab.model.cost import Cost, count_params, describe_size
from gptlab.model.generate import Sampling
from gptlab.model.linear import merge_linear_layers
from gptlab.model.modifier import modifiers_of
from gptlab.model.roles import role_of
