"""What can be done with a config or a run: train, resume, load, sample and score."""

from gptlab.api.prepare import (
    choose_machine,
    compiles,
    corpus_for,
    inputs_of,
    prepare_run,
    with_pinned_data,
)
from gptlab.api.settings import configure
from gptlab.api.telling import warn_of_drive
from gptlab.api.timing import seconds_per_step
from gptlab.api.train import check_same_updates, resume_run, start_run
