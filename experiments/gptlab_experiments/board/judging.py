"""Taking checked ideas through the policy's stages, and recording each decision with its reason."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gptlab import GptlabError, Run
from gptlab.api import load_run_corpus
from gptlab.config import LR_KEYS
from gptlab.support import fingerprint, note
from gptlab_experiments.board.policy import Policy, RunFailedError, Stage, run_together
from gptlab_experiments.board.records import Board, Confirmation, Entry
from gptlab_experiments.board.rules import Decision, min_std
from gptlab_experiments.study.launch.job import LOG
from gptlab_experiments.study.launch.scheduler import Scheduler
from gptlab_experiments.study.metrics import DEFAULT_METRIC, VAL_BPB
from gptlab_experiments.study.plan import StudyOptions
from gptlab_experiments.study.prepare import with_budget
from gptlab_experiments.study.results import Comparison
from gptlab_experiments.study.trials import Trial
from gptlab_experiments.study.verdict.compare import format_delta
from gptlab_experiments.study.verdict.fairness import FLOPS_TOLERANCE

T = TypeVar("T")
SCREENED_OUT = "Screened out"
"""How the commonest reason begins."""


@dataclasses.dataclass(eq=False)
class Contender:
    """An idea that is being judged: its entry as it now stands, and its trial."""

    entry: Entry
    trial: Trial
    """At the first screening seed, and after the search at its best learning rate."""


class Judge:
    """Judges ideas against one champion, and adds each decision to the board as it is reached."""

    def __init__(
        self, board: Board, champion: Trial, scheduler: Scheduler, options: StudyOptions
    ) -> None:
        self._board, self._champion, self._scheduler = board, champion, scheduler
        self._options = options
        self._policy = Policy(champion, scheduler, options.margin)

    def run(self, contenders: Sequence[Contender]) -> None:
        """Screen the ideas, check the survivors' learning rates, and confirm those that remain."""
        note(f"Screening {len(contenders)} against {self._champion.arm.name}.")
        survivors = self._run({each: self._screen(each) for each in contenders})
        if not survivors or self._scheduler.is_past_deadline:
            return
        note(f"Checking the learning rate of the champion, and of {len(survivors)} that survived.")
        tuned = self._run(
            {None: self._policy.search_lr(self._champion)}
            | {each: self._policy.search_lr(each.trial) for each in survivors}
        )
        if self._scheduler.is_past_deadline:
            return
        champion = tuned.pop(None)
        screened = self._run(
            {
                each: self._screen_tuned(each, champion[0], best)
                for each, (best, *_) in tuned.items()
            }
        )
        if finalists := dict(sorted(screened.items(), key=lambda item: item[1].delta or 0)):
            note(f"Confirming {len(finalists)} on fresh seeds and the other half of the text.")
            self._spend_budget(finalists, champion)
            best, *rivals = map(_for_confirming, champion)
            controls = [best, *(dataclasses.replace(each, phase="other-rate") for each in rivals)]
            self._run({each: self._confirm(each, controls) for each in finalists})

    def _run(self, stages: Mapping[Any, Stage[T | None]]) -> dict[Any, T]:
        """Run a stage for each contender, and return the results of those that are still in."""
        guarded = {each: self._guard(each, stage) for each, stage in stages.items()}
        results = run_together(guarded, self._scheduler)
        return {each: result for each, result in results.items() if result is not None}

    def _guard(self, contender: Contender | None, stage: Stage[T]) -> Stage[T | None]:
        """Run a stage. A failed run makes the idea invalid, and one of the champion's raises."""
        try:
            return (yield from stage)
        except RunFailedError as error:
            if not contender or error.arm is self._champion.arm:
                raise GptlabError(
                    f"A run of the champion failed: {error.failure}\nSee {error.folder / LOG}. The "
                    "same command continues from here."
                ) from None
            is_final = not error.failure.has_outside_cause
            self._decide(contender, "invalid", str(error.failure), is_final=is_final)
            return None

    def _screen(self, contender: Contender) -> Stage[Comparison | None]:
        """Screen an idea, and return its comparison if it survives."""
        comparison, survives = yield from self._policy.screen(self._champion, contender.trial)
        is_only_lr = "lr" in comparison.differences and comparison.differences.keys() <= LR_KEYS
        if survives and not is_only_lr:
            return comparison
        if any(run.has_diverged for run in self._policy.runs[self._champion.arm].values()):
            raise GptlabError("The champion diverged, so nothing can beat it. Pass a lower --lr.")
        decision: Decision = "discard"
        if is_only_lr:
            reason = "It changes only the learning rate, which is searched for every champion."
        elif comparison.verdict == "diverged":
            decision, reason = _diverged(self._policy.runs[contender.trial.arm].values())
        elif not comparison.deltas:
            decision, reason = "invalid", comparison.sentence
        elif not any(comparison.deltas):
            reason = "It changes nothing here: its run ended with exactly the champion's loss."
        else:
            runs = "one run" if comparison.seeds == 1 else f"{comparison.seeds} runs"
            reason = f"{SCREENED_OUT} after {runs}, as unlikely to gain {_margin(comparison)}."
        self._decide(contender, decision, reason, comparison=_without_interval(comparison))
        return None

    def _screen_tuned(
        self, contender: Contender, champion: Trial, idea: Trial
    ) -> Stage[Comparison | None]:
        """Screen an idea again with each side at its best learning rate, from the runs so far."""
        comparison, survives = yield from self._policy.screen_at_once(champion, idea)
        contender.trial = idea
        if survives:
            return comparison
        reason = (
            f"Its gain comes from the learning rate. With each at its best, {_lrs(comparison)}, it "
            f"gains less than {_margin(comparison)}."
        )
        self._decide(contender, "discard", reason, comparison=_without_interval(comparison))
        return None

    def _spend_budget(
        self, finalists: Mapping[Contender, Comparison], champion: Sequence[Trial]
    ) -> None:
        """Give each finalist the next share of the error budget, unless it already has one."""
        first_seed = self._board.fresh_seed(self._champion.seed)
        for each, screening in finalists.items():
            trials = fingerprint([trial.but(seed=0).key for trial in (*champion, each.trial)])
            # On another device or at other learning rates, it would be a second chance.
            if each.entry.confirmation and each.entry.confirmation.trials == trials:
                continue
            number, std = self._board.next_confirmation(), min_std(screening.deltas)
            confirmation = Confirmation(number, first_seed, std, trials)
            each.entry = self._board.add(dataclasses.replace(each.entry, confirmation=confirmation))

    def _confirm(self, contender: Contender, champion: Sequence[Trial]) -> Stage[None]:
        """Confirm an idea. If it is better with more FLOPs, also measure it without them."""
        entry, idea = contender.entry, _for_confirming(contender.trial)
        assert entry.confirmation and entry.checked
        comparison, decision = yield from self._policy.confirm(champion, idea, entry.confirmation)
        reason, equal_flops_delta = _confirmed_reason(comparison, decision), None
        ratio = self._flops_ratio(contender)
        if decision == "keep" and ratio > 1 + FLOPS_TOLERANCE and self._options.match != "time":
            _, shorter = with_budget([champion[0], idea], "flops", self._scheduler.store)
            shorter = dataclasses.replace(shorter, phase="budget")
            first_seed = entry.confirmation.first_seed
            matched = yield from self._policy.measure(champion[0], shorter, first_seed)
            reason, equal_flops_delta = f"{reason} {_flops_reason(ratio, matched)}", matched.delta
        if decision == "keep" and entry.checked.may_leak:
            decision = "unsure"
            reason += " It is not kept, since a check for leaks could not tell (run-exp check)."
        self._decide(
            contender, decision, reason, comparison=comparison, equal_flops_delta=equal_flops_delta
        )

    def _flops_ratio(self, contender: Contender) -> float:
        """Return the FLOPs of the idea's training over those of the champion's."""
        return contender.trial.prepared.flops / self._champion.prepared.flops

    def _decide(
        self,
        contender: Contender,
        decision: Decision,
        reason: str,
        is_final: bool = True,
        **found: Any,
    ) -> None:
        """Add the idea's decision to the board, with its cost and the entry's fields in `found`."""
        runs = self._policy.runs[contender.trial.arm].values()
        decided = dataclasses.replace(
            contender.entry,
            decision=decision,
            reason=reason,
            is_final=is_final,
            flops_ratio=self._flops_ratio(contender),
            runs=[run.folder.relative_to(self._board.folder).as_posix() for run in runs],
            seconds=sum(run.outcome.train_seconds for run in runs),
            **found,
        )
        contender.entry = self._board.add(decided)
        note(f"  {decided.arm}: {decision}. {reason}")


def _for_confirming(trial: Trial) -> Trial:
    """Return the trial, scored on the half of the validation text that screening does not see."""
    run = trial.prepared.but(val_half="second")
    run = dataclasses.replace(run, corpus=load_run_corpus(run.config, quietly=True))
    return dataclasses.replace(trial.on_text_of(run), phase="main")


def _without_interval(comparison: Comparison) -> Comparison:
    """Return a screening's comparison with no confidence interval, which stopping early voids."""
    return dataclasses.replace(comparison, ci=None, interval=None, verdict=None, sentence="")


def _diverged(runs: Iterable[Run]) -> tuple[Decision, str]:
    """Return the decision on an idea that diverged in one of its `runs`, and the reason."""
    outcome = next(run.outcome for run in runs if run.has_diverged)
    where = f", first in {outcome.diverged_module}" if outcome.diverged_module else ""
    if (outcome.diverged_step or 0) <= 1:
        return "invalid", f"Its loss is NaN or far too high from the first step{where}."
    advice = "It may need a lower learning rate of its own."
    return "discard", f"It diverged at step {outcome.diverged_step}{where}. {advice}"


def _margin(comparison: Comparison) -> str:
    metric = DEFAULT_METRIC if comparison.metric == DEFAULT_METRIC.name else VAL_BPB
    return f"the margin of {comparison.margin:.3g} {metric.unit}"


def _lrs(comparison: Comparison) -> str:
    return f"{comparison.lr:g} against the champion's {comparison.control_lr:g}"


def _confirmed_reason(comparison: Comparison, decision: Decision) -> str:
    """Return the reason for the decision that a confirmation reached."""
    if comparison.delta is None or not comparison.ci:
        return comparison.sentence
    conclusion = {
        "keep": "It is better",
        "discard": f"It gains less than {_margin(comparison)}",
        "unsure": "It may be better, but its confidence interval includes zero",
    }[decision]
    return (
        f"{conclusion}: Δ is {format_delta(comparison.delta, comparison.ci)} on {comparison.seeds} "
        f"fresh seeds, at a learning rate of {_lrs(comparison)}."
    )


def _flops_reason(ratio: float, matched: Comparison) -> str:
    """Return what is left of a gain when the idea has no more FLOPs than the champion."""
    spends = f"{ratio:.2f} times the champion's FLOPs"
    if matched.delta is None:
        return f"It takes {spends}, and gives no Δ at equal FLOPs."
    if matched.delta < -matched.margin:
        return f"It takes {spends}, and at equal FLOPs Δ is still {matched.delta:+.3f}."
    return (
        f"The gain comes only from taking {spends}: at equal FLOPs Δ is {matched.delta:+.3f}. "
        "--match flops judges it that way."
    )
