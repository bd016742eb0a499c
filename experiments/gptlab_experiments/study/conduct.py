"""A study from start to end: check, plan, tune, run, conclude."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gptlab import GptlabError
from gptlab.config.diff import file_name
from gptlab.config.options import parse_into
from gptlab.config.resolve import Layer, parse_layer
from gptlab.config.variants import Registry
from gptlab.listeners.wandb import choose_mode
from gptlab.plugins.provenance import plugins_needed
from gptlab.storage.folder import RunFolder, quoted
from gptlab.storage.sources import require_plugins
from gptlab.support.console import note
from gptlab.support.errors import Interrupted
from gptlab.support.files import exclusive, fingerprint, write_record
from gptlab_experiments.study import matching, sharing, tuning
from gptlab_experiments.study.announcement import announce
from gptlab_experiments.study.design import (
    OUTPUT_KEYS,
    STUDY_KEYS,
    ArmSpec,
    Cell,
    StudyOptions,
    design_arms,
    make_cells,
    public_name,
    refuse_twins,
)
from gptlab_experiments.study.execute import Executor, LocalExecutor, execute
from gptlab_experiments.study.jobs import Job, JobMaker
from gptlab_experiments.study.plan import FILE, Plan
from gptlab_experiments.study.publish import publish
from gptlab_experiments.study.results import Arm, Group, Result
from gptlab_experiments.study.screening import screen
from gptlab_experiments.study.slurm import SlurmExecutor
from gptlab_experiments.study.verdicts import conclude


def conduct_study(
    specs: Sequence[ArmSpec], layers: Sequence[Layer], registry: Registry, command: str
) -> dict[str, Any]:
    """With no arms, the study in --out goes on, and `layers` amend it."""
    given = [{key.replace("-", "_"): value for key, value in layer.items()} for layer in layers]
    options = {key: layer.pop(key) for layer in given for key in STUDY_KEYS if key in layer}
    flags = [parse_layer(layer, registry) for layer in given]
    outs = [out for layer in flags if (out := layer.pop("out", None))]
    folder = RunFolder(outs[-1]).path if outs else None
    earlier = Plan.read(folder) if folder else None
    if earlier and folder and not specs:
        require_plugins(folder / FILE, earlier.plugins, registry)
        if earlier.options.get("slurm") and "slurm" not in options:
            # Such settings can hold shell commands, so a stored file's are never used.
            raise GptlabError(
                f"This study ran on a cluster. Go on with `run-exp study --out {quoted(folder)}` "
                "and its --slurm settings, or --slurm None to run the rest here."
            )
        stored = [parse_layer(layer, registry) for layer in earlier.flags]
        plan = Plan(
            earlier.arms,
            [*stored, *filter(None, flags)],
            earlier.options | options,
            earlier.command,
        )
    else:
        plan = Plan(design_arms(specs, registry), [*flags], options, command)
    groups = make_cells(plan.arms, plan.flags, parse_into(StudyOptions, plan.options), registry)
    folder = folder or Path("runs", _name(plan, hide=False))
    if not Plan.read(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise GptlabError(f"{folder} is neither empty nor a study's folder. Choose another --out.")
    study = Study(folder, plan, groups, registry)
    with exclusive(folder):
        try:
            return study.conduct()
        except KeyboardInterrupt:
            go_on = RunFolder(folder).resume_command(registry.files)
            raise Interrupted(f"Run the same command again, or:\n  {go_on}") from None


def _name(plan: Plan, hide: bool) -> str:
    """The same for the same question, so that asking again finds the runs."""
    flags = [{k: v for k, v in layer.items() if k not in OUTPUT_KEYS} for layer in plan.flags]
    asked = {key: plan.options.get(key) for key in ("vary", "tune_lr", "match")}
    arms = [dataclasses.asdict(arm) for arm in plan.arms]
    names = "-vs-".join(public_name(arm.name) if hide else arm.name for arm in plan.arms[:2])
    return f"study-{file_name(names)}-{fingerprint(arms, [*filter(None, flags)], asked)[:6]}"


class Study:
    def __init__(
        self, folder: Path, plan: Plan, groups: list[list[Cell]], registry: Registry
    ) -> None:
        """Whatever can be refused is refused here, before the folder is made."""
        self.folder, self.plan, self.groups, self.registry = folder, plan, groups, registry
        self.options = parse_into(StudyOptions, plan.options)
        if earlier := Plan.read(folder):
            kept = ("name", "threads", "steps", "looks", "published")
            self.plan = plan = dataclasses.replace(
                plan, **{key: getattr(earlier, key) for key in kept}
            )
        plan.name = plan.name or _name(plan, hide=True)
        self.output = groups[0][0].request.config.output
        self.first_seed = groups[0][0].request.config.training.seed
        choose_mode(self.output.wandb)
        self.warnings = screen(self.cells, registry)
        self.maker = JobMaker(folder, plan.name, registry)
        for cell in self.cells:
            if not self.maker.workload(cell).corpus.val.tokens:
                raise GptlabError(
                    f"{cell.label} has no validation split to be judged on. See --split."
                )
        self.executor = self._share_machine()
        if self.options.match:
            self.groups = [self._matched(group, self.options.match) for group in self.groups]
            for group in self.groups:
                refuse_twins(group)

    @property
    def cells(self) -> list[Cell]:
        return [cell for group in self.groups for cell in group]

    def _share_machine(self) -> Executor:
        options, executor = self.options, None
        if options.slurm:
            if options.match == "time":
                raise GptlabError("--match time would time this machine, not the cluster's nodes.")
            executor = SlurmExecutor(self.folder, options.slurm, self.registry, options.jobs)
            self.at_once, threads = options.jobs or 0, executor.threads
        else:
            runs = len(self.cells) * options.seeds
            self.at_once, threads = sharing.divide(self.cells, self.maker, runs, options.jobs)
        self.plan.threads = self.plan.threads or threads
        if not options.slurm and not options.jobs:  # the stored threads may fill more cores each
            self.at_once = max(1, self.at_once * threads // max(threads, self.plan.threads))

        def placed(cell: Cell) -> Cell:
            machine = cell.request.config.machine
            device = machine.device
            if executor and device == "auto":
                device = "cuda" if executor.wants_gpu else "cpu"
            return cell.but(threads=machine.threads or self.plan.threads, device=device)

        self.groups = [[placed(cell) for cell in group] for group in self.groups]
        return executor or LocalExecutor(self.registry, self.at_once)

    def conduct(self) -> dict[str, Any]:
        from gptlab_experiments.study.report import write_report

        plan, options = self.plan, self.options
        needed = (plugins_needed(self.registry, c.request.config.settings()) for c in self.cells)
        plan.plugins = list({fingerprint(p): p for plugins in needed for p in plugins}.values())
        plan.write(self.folder)
        note(f"Study in {self.folder}, seeds {self._seeds()[0]} to {self._seeds()[-1]}:")
        announce(self.cells, self.maker, options, self._seeds(), self.at_once)
        searches: list[tuning.Search] = []
        if options.tune_lr:
            self.groups, searches = tuning.tune(self.groups, self._score_for_tuning)
            for search in (search for search in searches if search.is_on_edge):
                edge = f"the best rate for {search.cell.label} is at the search's limit"
                self.warnings.setdefault(search.cell.name, []).append(edge)
        self._execute([job for seed in self._seeds() for job in self._jobs(self.cells, seed)])

        groups = [
            Group(
                [self._arm(cell) for cell in cells],
                _title(cells[0]),
                cells[0].vary,
                options.tune_lr,
            )
            for cells in self.groups
        ]
        self._note_earlier_looks()
        answer = conclude(groups, options.margin, self.warnings) | {
            "folder": str(self.folder),
            "command": plan.command,
            "tuning": [search.describe() for search in searches],
            "failed_runs": sum(len(arm.failed) for group in groups for arm in group.arms),
        }
        answer["report"] = str(write_report(self.folder, answer, groups, options.vary))
        write_record(self.folder / "study.json", answer)
        verdicts = fingerprint(answer["comparisons"], self.output.wandb, self.output.wandb_project)
        if verdicts != plan.published and publish(self.folder, plan.name, self.output, answer):
            plan.published = verdicts
        plan.write(self.folder)
        return answer

    def _seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.options.seeds)

    def _jobs(self, cells: Sequence[Cell], seed: int, phase: str = "main") -> list[Job]:
        return [self.maker.job(cell, seed, phase) for cell in cells]

    def _execute(self, jobs: Sequence[Job]) -> None:
        execute(jobs, self.executor, self.registry)

    def _matched(self, group: Sequence[Cell], budget: str) -> list[Cell]:
        key = fingerprint(budget, [self.maker.key(cell) for cell in group])
        if key not in self.plan.steps:
            self.plan.steps[key] = matching.matched_steps(group, self.maker, budget)
        return [
            cell
            if steps == self.maker.workload(cell).windows.steps
            else cell.but(steps=steps, tokens=None, epochs=None)
            for cell, steps in zip(group, self.plan.steps[key], strict=True)
        ]

    def _score_for_tuning(self, cells: list[Cell]) -> list[float | None]:
        jobs = self._jobs(cells, self.first_seed + tuning.SEED_OFFSET, "tuning")
        self._execute(jobs)
        return [RunFolder(job.folder).read_summary().get("val_loss") for job in jobs]

    def _arm(self, cell: Cell) -> Arm:
        arm = Arm(cell.name)
        for seed in self._seeds():
            job = self.maker.job(cell, seed, "main")
            if job.is_done() and (result := Result.read(job.folder)):
                arm.results[seed] = result
            else:
                arm.failed.append(seed)
        return arm

    def _note_earlier_looks(self) -> None:
        seeds, looks = self.options.seeds, self.plan.looks
        for control, *arms in self.groups:
            for cell in arms:
                key = fingerprint(self.maker.key(control), self.maker.key(cell))
                looks[key] = min(looks.get(key, seeds), seeds)
                warning = (
                    f"extended from {looks[key]} to {seeds} seeds after an answer; adding seeds "
                    "until a result appears gives about 20% false positives"
                )
                if looks[key] < seeds and warning not in self.warnings.setdefault(cell.name, []):
                    self.warnings[cell.name].append(warning)


def _title(cell: Cell) -> str:
    return cell.label.removeprefix(cell.name).removeprefix(" at ")
