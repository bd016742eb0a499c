"""Scoring a model on the tasks of lm-evaluation-harness, which is an optional extra."""
