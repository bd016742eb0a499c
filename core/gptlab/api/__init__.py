"""What can be done with a config or a run: train, resume, load, sample and score."""
