"""GPT-2, small enough for a laptop."""

from gptlab import Experiment

experiment = Experiment("baseline")
