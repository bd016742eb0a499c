"""The one training loop, and what it needs from the machine."""
