"""What hears a run's events."""

from gptlab.listeners.files import FolderWriter
from gptlab.listeners.terminal import Terminal
from gptlab.listeners.wandb import WandbListener, WandbRun, choose_mode, project_name
