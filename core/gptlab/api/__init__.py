"""The operations on a config or a run: training, resuming, loading, sampling and scoring."""

from gptlab.api.execute import RunOptions
from gptlab.api.mixing import describe_mix, most_repeated_text
from gptlab.api.notices import text_size_warnings, warn_about_google_drive
from gptlab.api.prepare import (
    choose_machine,
    input_fingerprints,
    kept_weights_fingerprint,
    load_run_corpus,
    pin_hub_datasets,
    prepare_run,
    should_compile,
    text_fingerprints,
    validation_interval,
    weights_fingerprint,
)
from gptlab.api.settings import configure
from gptlab.api.timing import seconds_per_step
from gptlab.api.train import check_same_global_batch, resume_run, start_run
from gptlab.api.trained_model import TokenModel
