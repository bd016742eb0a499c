"""GPT-2, assembled from the parts that the registry offers."""

from gptlab.model.generate import Sampling
