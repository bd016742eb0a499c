"""What can be done with a config or a run: train, resume, load, sample and score."""

from gptlab.api.prepare import (
    choose_machine,
    input_fingerprints,
    load_run_corpus,
    pin_hub_datasets,
    prepare_run,
    should_compile,
)
from gptlab.api.settings import configure
from gptlab.api.telling import warn_about_google_drive
from gptlab.api.timing import seconds_per_step
from gptlab.api.train import check_same_global_batch, resume_run, start_run
