"""Loading the tasks that --tasks names, and running the harness on a model."""

import importlib.util
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from gptlab import GptlabError, TrainedModel
from gptlab.api import TokenModel
from gptlab.support import did_you_mean
from gptlab_experiments.downstream.scores import TaskResult, task_result

_SEED, _FEW_SHOT_SEED = 0, 1234
"""The harness's own defaults."""
_BOOTSTRAP_DRAWS = 1000


class Tasks:
    """The tasks that a command names, loaded once and then scored for any number of models."""

    def __init__(self, listed: str, limit: int | None) -> None:
        if not importlib.util.find_spec("lm_eval"):
            raise GptlabError(
                "--tasks needs lm-evaluation-harness. In gptlab's folder, run: "
                'pip install ".[eval]"'
            )
        # Or the datasets library reports each load, even of a local file, to its makers.
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # a pool of forks can hang after torch
        self._limit, self._loaded = limit, _load(listed)
        self._members = {name: [name] for name in self._loaded["tasks"]} | {
            name: [task.task_name for task in group.get_all_tasks()]
            for name, group in self._loaded["groups"].items()
        }
        inner = {name for names in self._loaded["group_map"].values() for name in names}
        self.names = [name for name in self._members if name not in inner]
        """The tasks and groups that were asked for, without the members of those groups."""

    def score(self, model: TrainedModel, context: int | None) -> dict[str, TaskResult]:
        """Return the model's results on each task and group, by name."""
        from lm_eval.evaluator import evaluate

        from gptlab_experiments.downstream.adapter import Adapter

        adapter, tasks = Adapter(TokenModel(model, context)), self._loaded["tasks"]
        for task in tasks.values():
            task.set_fewshot_seed(_FEW_SHOT_SEED)  # so that every model sees the same examples
        with _harness_errors(f"lm-evaluation-harness could not score {', '.join(self.names)}"):
            found = evaluate(adapter, self._loaded, self._limit, bootstrap_iters=_BOOTSTRAP_DRAWS)
        return {
            name: task_result(
                found["results"].get(name, {}),
                [(tasks[each], sample) for each in members for sample in found["samples"][each]],
            )
            for name, members in self._members.items()
        }

    def is_higher_better(self, name: str, metric: str) -> bool:
        """Return whether a higher value of a task's or a group's `metric` is better."""
        task = self._loaded["tasks"][self._members[name][0]]
        return task.higher_is_better().get(metric.partition(",")[0]) is not False


def _load(listed: str) -> Any:
    """Return the harness's tasks and groups for the names and YAML files in `listed`."""
    from lm_eval.tasks import TaskManager

    names = [listed] if os.path.isfile(listed) else listed.split(",")  # noqa: PTH113
    names = [os.path.expanduser(name.strip()) for name in names if name.strip()]  # noqa: PTH111
    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    if missing := [file for file in files if not Path(file).is_file()]:
        raise GptlabError(f"--tasks names {missing[0]}, which does not exist.")
    if not names:
        raise GptlabError("--tasks takes names or YAML files, such as hellaswag,my-quiz.yaml.")
    failure = f"lm-evaluation-harness could not load {', '.join(names)}"
    with _harness_errors(failure):
        # The harness takes a group only by name, from a folder that also has its members.
        definitions = {file: _read_definition(Path(file)) for file in files}
        groups = {file: each["group"] for file, each in definitions.items() if _is_group(each)}
        manager = TaskManager(
            include_path=[Path(file).parent for file in groups],
            include_defaults=bool(groups) or names != files,  # which take seconds to list
        )
        if name := next((each for each in names if each not in (*files, *manager.all_tasks)), None):
            raise GptlabError(
                f"lm-evaluation-harness has no task {name!r}."
                f"{did_you_mean(name, manager.all_tasks)} `lm-eval ls tasks` lists them. For a "
                "task of your own, give its YAML file."
            )
        return manager.load([groups.get(name, name) for name in dict.fromkeys(names)])


def _read_definition(path: Path) -> dict[str, Any]:
    """Read a task's YAML file, and name any missing keys, which the harness's errors do not."""
    import yaml

    content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # which reads any tag as text
    definition = content if isinstance(content, dict) else {}
    needed = ["task"]
    if _is_group(definition):
        needed += ["group"]
    elif not definition.keys() & {"include", "class", "custom_dataset"}:  # which supply the rest
        needed += ["dataset_path", "doc_to_text", "doc_to_target"]
        needed += ["doc_to_choice"] if definition.get("output_type") == "multiple_choice" else []
    if missing := [key for key in needed if key not in definition]:
        raise GptlabError(f"{path} lacks {', '.join(missing)}. docs/tasks.md has an example.")
    return definition


def _is_group(definition: dict[str, Any]) -> bool:
    """Return whether a YAML file's content defines a group of tasks."""
    return isinstance(definition.get("task"), list)


@contextmanager
def _harness_errors(failure: str) -> Iterator[None]:
    """Run the harness with its seed and off standard output, and make its errors the user's."""
    state = random.getstate()
    random.seed(_SEED)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except GptlabError:
        raise
    except Exception as error:  # a template, a data file or a download, in any library's class
        raise GptlabError(f"{failure}: {type(error).__name__}: {error}") from error
    finally:
        random.setstate(state)
