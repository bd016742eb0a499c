"""GPT-2, assembled from the parts that the registry offers."""

from gptlab.model.generate import Sampling
from gptlab.model.modifier import modifiers_of
from gptlab.model.roles import role_of
