"""`run-exp eval STUDY --tasks`: judging a study's arms on each task, paired by seed and by item."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError, Run
from gptlab.config import Registry
from gptlab.support import unknown_name_error
from gptlab_experiments.downstream.harness import Tasks
from gptlab_experiments.downstream.scores import LOG_LIKELIHOOD, TaskResult
from gptlab_experiments.study.arms import ArmResults, Group, format_settings
from gptlab_experiments.study.metrics import Direction, Metric, ScoredText, Scorer
from gptlab_experiments.study.rescoring import EvalScorer, score_runs
from gptlab_experiments.study.results import EvalResults
from gptlab_experiments.study.verdict.analysis import analyse, make_verdict_config

_MARGIN = 0.02
"""In nats per answer for the log-likelihood, and two points of an accuracy."""


class _TaskScorer(Scorer):
    """Scores runs by one metric of one task, given each run's result by its folder."""

    def __init__(self, results: Mapping[Path, TaskResult], metric: str) -> None:
        self._results, self._metric = results, metric

    def score(self, run: Run, metric: Metric) -> float | None:
        result = self._results.get(run.folder)
        return result.metrics[self._metric] if result else None

    def other_scores(self, run: Run) -> dict[str, float | None]:
        first = next(iter(self._results.values()))
        own = self._results[run.folder].metrics if run.folder in self._results else {}
        return {name: own.get(name) for name in first.metrics if name != self._metric}

    def by_item(self, run: Run) -> Sequence[float]:
        return self._results[run.folder].by_item[self._metric]

    def text(self, run: Run) -> ScoredText:
        return ScoredText(("the task's items",), 0, None)


def judge_on_tasks(
    folder: Path,
    tasks: Tasks,
    score: Callable[[Run], dict[str, TaskResult]],
    metric: str | None,
    control: str | None,
    registry: Registry,
) -> tuple[EvalResults, list[Group]]:
    """Score every run of the study in `folder`, and compare its arms on each of `tasks`.

    `metric` replaces the log-likelihood. Also return the groups, one for each task.
    """

    def evaluate(run: Run) -> dict[str, TaskResult]:
        """Score a run, and stop at the first if a task has no such metric."""
        results = score(run)
        for name in tasks.names:
            _choose_metric(name, results[name], metric)
        return results

    scorer = EvalScorer(evaluate, None)
    stored, scored_groups = score_runs(folder, scorer, control, registry)
    groups: list[Group] = []
    by_task = {}
    for name in tasks.names:
        results = {path: scores[name] for path, scores in scorer.scores.items()}
        by_task[name] = {str(path): result.to_json() for path, result in results.items()}
        key = _choose_metric(name, next(iter(results.values())), metric)
        direction: Direction = "higher" if tasks.is_higher_better(name, key) else "lower"
        unit = "nats per answer" if key == LOG_LIKELIHOOD else key
        judged = Metric(f"{name}/{key}", direction, _MARGIN, unit, key, "")
        groups += [
            [_on_task(arm, name, judged, results) for arm in group] for group in scored_groups
        ]
    verdicts = analyse(
        groups, make_verdict_config(groups, _MARGIN, stored.sequential, stored.folds)
    )
    located: dict[str, Any] = {
        "folder": str(folder),
        "positions": [],
        "plot": None,
        "tasks": by_task,
    }
    return EvalResults(**vars(verdicts), **located), groups


def _choose_metric(name: str, result: TaskResult, metric: str | None) -> str:
    """Return the metric to judge a task by, and raise unless each item has a value of it."""
    if result.items < 2:
        raise GptlabError(f"A verdict on {name} needs two items or more. Raise --limit.")
    if not result.by_item:
        raise GptlabError(f"No metric of {name} is a mean over its items, so none can be paired.")
    if metric and metric not in result.by_item:
        raise unknown_name_error(f"--metric of {name}", metric, result.by_item)
    return metric or next(iter(result.by_item))


def _on_task(
    arm: ArmResults, name: str, metric: Metric, results: Mapping[Path, TaskResult]
) -> ArmResults:
    """Return the arm as it is judged on the task `name`, with a caveat if it only guesses there."""
    vary = (arm.design.vary or {}) | {"tasks": name}
    own = [results[run.folder] for run in arm.runs.values() if run.folder in results]
    if 2 * sum(bool(result.at_chance) for result in own) > len(own):
        arm = arm.with_caveats([f"the accuracy of {arm.name} is at chance, {own[0].chance:.0%}"])
    return dataclasses.replace(
        arm,
        design=dataclasses.replace(arm.design, vary=vary, title=format_settings(vary)),
        metric=metric,
        scorer=_TaskScorer(results, metric.label),
        budgets=tuple(_on_task(each, name, metric, results) for each in arm.budgets),
    )
