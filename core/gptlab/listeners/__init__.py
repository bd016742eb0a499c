"""The listeners that send a run's events to the terminal, its folder, W&B and plugins."""

from gptlab.listeners.wandb import WandbRun, choose_mode, project_name, run_columns
