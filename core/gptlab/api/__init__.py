"""What can be done with a config or a run: train, resume, load, sample and score."""

from gptlab.api.prepare import (
    compiles,
    corpus_for,
    inputs_of,
    prepare_run,
    suggest_compact_vocabulary,
)
from gptlab.api.run import Run, TrainedModel, load
from gptlab.api.settings import configure
from gptlab.api.train import (
    Experiment,
    check_same_updates,
    layers_of,
    resume,
    resume_run,
    start_run,
)
