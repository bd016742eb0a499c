"""A study's results as tables, plots and an HTML page, and on Weights & Biases (W&B)."""
