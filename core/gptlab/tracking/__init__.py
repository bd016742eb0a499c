"""Listeners to training events: the run folder, the terminal and Weights & Biases."""
