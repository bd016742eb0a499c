"""The listeners that send a run's events to the terminal, its folder, W&B and plugins."""

from gptlab.listeners.wandb import choose_mode, log_once, project_name, run_columns
