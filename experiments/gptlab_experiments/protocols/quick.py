"""A verdict in minutes on a laptop: a narrow GPT-2, trained so that seeds agree."""

from gptlab import Experiment

protocol = Experiment(
    "quick", layers=3, width=64, optimizer="muon", muon_momentum=0.9, vocab_size=512
)
