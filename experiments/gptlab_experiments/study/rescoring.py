"""`eval STUDY`: the study's question again, with its stored weights scored on something else."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gptlab import GptlabError, Run
from gptlab.config import Registry
from gptlab.support import note
from gptlab_experiments.study.arms import Arm, ArmTables
from gptlab_experiments.study.report.figures import write_positions
from gptlab_experiments.study.stored import put_first, read_study, screen_late
from gptlab_experiments.study.verdict.answer import Answer, ByPosition, Rescored
from gptlab_experiments.study.verdict.conclude import conclude, rules_for
from gptlab_experiments.study.verdict.contrast import band, contrast

Scores = dict[str, Any]
"""What `TrainedModel.evaluate` returns."""


@dataclass
class _Scorer:
    evaluate: Callable[[Run], Scores]
    split: str | None
    """Of each run's own corpus. None for one text that all of them are scored on."""
    scores: dict[Path, Scores] = dataclasses.field(default_factory=dict)

    def rescore(self, arm: Arm) -> None:
        """At every rate that it ran, so that a tuned arm's interval still allows for the choice."""
        runs = [run for own in arm.by_rate.values() for run in own.values()]
        try:
            scores = [*map(self._score, runs)]
        except GptlabError as error:
            arm.unscored = f"{arm.name} cannot be scored that way. {str(error).rstrip('.')}"
            scores = [None] * len(runs)
        for run, found in zip(runs, scores, strict=True):
            arm.add(run.settings["seed"], [self._rescored(run, found)])

    def _score(self, run: Run) -> Scores | None:
        if not run.has_diverged and run.folder not in self.scores:
            self.scores[run.folder] = self.evaluate(run)
        return self.scores.get(run.folder)

    def _rescored(self, run: Run, scores: Scores | None) -> Run:
        """The run as if this had been its validation text."""
        new, record, found = copy.copy(run), run.record, scores or {}
        losses: Scores = {"val_loss": found.get("loss"), "val_bpb": found.get("bpb")}
        new.outcome = dataclasses.replace(run.outcome, **losses)
        if self.split == "val":
            return new
        text = record.data.test
        if not self.split:
            sizes = {"tokens": found.get("tokens", 0), "bytes": found.get("bytes")}
            text = dataclasses.replace(text, fingerprint="other text", **sizes)
        data, options = dataclasses.replace(record.data, val=text), {"eval_tokens": None}
        new.record = dataclasses.replace(
            record, data=data, options=record.options | options, overlap=None
        )
        return new


def rescore(
    folder: Path,
    evaluate: Callable[[Run], Scores],
    split: str | None,
    control: str | None,
    picture: Path,
    registry: Registry,
) -> Rescored:
    (stored, tables), scorer = read_study(folder), _Scorer(evaluate, split)
    if control:
        put_first(control, tables)
    arms = [*itertools.chain(*tables), *(arm for table in tables for arm in table[0].budgets)]
    for arm in arms:
        note(f"Scoring {arm.label}.")
        screen_late(arm, registry)
        scorer.rescore(arm)
    if not scorer.scores:
        reasons = [arm.unscored for arm in arms if arm.unscored]
        raise GptlabError(f"{reasons[0]}." if reasons else f"No run of {folder} has finished.")
    for first, *others in tables:
        if first.unscored and len(able := [arm for arm in others if not arm.unscored]) > 1:
            first.unscored += f". To compare the others, pass --control {able[0].name}"
    answer = conclude(tables, rules_for(tables, stored.margin, stored.sequential, stored.folds))
    positions = [*_by_position(answer, tables, scorer.scores, stored.folds)]
    found = Rescored(**vars(answer), folder=str(folder), positions=positions, plot=str(picture))
    write_positions(picture, found, (arm.name for table in stored.tables for arm in table.arms))
    return found


def _by_position(
    answer: Answer, tables: ArmTables, scores: dict[Path, Scores], folds: int | None
) -> Iterator[ByPosition]:
    def losses(run: Run) -> Any:
        return scores[run.folder]["by_position"]

    # Under two tokenizers, one position is not one place in the text.
    alike = {(r.table, r.arm) for r in answer.comparisons if r.deltas and r.metric == "val_loss"}
    for index, table in enumerate(tables):
        for arm in (arm for arm in table if arm.runs and not (arm.unscored or arm.diverged)):
            found = ByPosition(arm.name, index, contrast({arm: 1}, losses).mean(0).tolist())
            if (index, arm.name) in alike and len(losses(table[0].example)) == len(found.loss):
                _, *rest = band((), contrast({arm: 1, table[0]: -1}, losses, folds), folds)
                found.delta, found.low, found.high = (each.tolist() for each in rest)
            yield found
