"""A metric that gptlab does not define gets verdicts, through the whole of a study."""

from pathlib import Path

import pytest
import scipy.stats

import gptlab
from gptlab.plugins import load_registry
from gptlab_experiments import load_study
from gptlab_experiments.study.api import start_study
from gptlab_experiments.study.metrics import Metric
from helpers import prose

ACCURACY = Metric("accuracy", "higher", 0.01, "in accuracy", "accuracy", "val/accuracy")
PLUGIN = '''
import torch

import gptlab


class Accuracy:
    """The fraction of a text's bytes that the model predicts."""

    def __call__(self, event):
        if isinstance(event, gptlab.events.Started):
            self.model = event.model
        if isinstance(event, gptlab.events.Logged) and "val/loss" in event.metrics:
            ids = torch.tensor([*TEXT.encode()[: 40 * 17]]).view(40, 17)
            with torch.no_grad():
                guesses = self.model.eval().logits(ids[:, :-1]).argmax(-1)
            event.metrics["val/accuracy"] = (guesses == ids[:, 1:]).float().mean()


@gptlab.hookimpl
def gptlab_listeners():
    return [Accuracy()]
'''


@pytest.fixture
def study(tiny, trained):
    Path("accuracy.py").write_text(f"{PLUGIN}\nTEXT = {prose(200, seed=1)!r}", encoding="utf-8")
    settings = tiny | {"steps": 40, "eval_every": 40, "seeds": 3, "out": "study"}

    def run(*arms, **options):
        return start_study(arms, [settings | options], load_registry(["accuracy.py"]), "", ACCURACY)

    return run


def accuracies(arm):
    return [gptlab.Run(folder).metrics[-1]["val/accuracy"] for folder in arm.runs]


@pytest.mark.long
def test_a_higher_accuracy_is_better_and_is_reported_in_its_own_unit(study, cli):
    results = study("lr=1e-6", "lr=0.02")
    (comparison,), (control, arm) = results.comparisons, results.tables[0].arms
    expected = scipy.stats.ttest_rel(accuracies(arm), accuracies(control)).confidence_interval()
    assert (comparison.metric, comparison.margin) == ("accuracy", 0.01)
    assert comparison.ci == pytest.approx(tuple(expected))
    assert (comparison.verdict, comparison.delta > 0) == ("better", True)
    assert comparison.sentence.endswith("in accuracy.")

    # The stored study is judged by its own metric, without the code that defined it.
    (reverse,) = cli("compare", "study", control="lr=0.02", json=True).ok().json["comparisons"]
    assert (reverse["verdict"], reverse["delta"]) == ("worse", pytest.approx(-comparison.delta))
    assert "Accuracy ± sd" in cli("report", "study").ok().out
    (row,) = load_study("study")["comparisons"]
    assert row["accuracy"] == pytest.approx(sum(accuracies(arm)) / 3)


@pytest.mark.long
def test_tuning_seeks_the_highest_accuracy(study):
    results = study("baseline", "rope", tune_lr=True, lr=0.002, seeds=2)
    assert len(results.tuning) == 2
    for tuning in results.tuning:
        # Accuracy rises with the learning rate from here, so the search must extend upwards only.
        assert tuning.points[0][0] == 0.001
        assert tuning.lr > 0.002
