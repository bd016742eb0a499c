"""`python -m gptlab_experiments` is `run-exp`. torchrun starts it this way."""

from gptlab_experiments.cli.main import run

if __name__ == "__main__":
    run()
