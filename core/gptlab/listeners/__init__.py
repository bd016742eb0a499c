"""What hears a run's events."""

from gptlab.listeners.wandb import WandbRun, choose_mode, project_name
