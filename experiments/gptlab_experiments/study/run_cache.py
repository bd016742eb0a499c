"""Taking finished runs from the other studies under one runs/ folder."""

import glob
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab import GptlabError, Run
from gptlab.storage import RunFolder, RunRecord
from gptlab.support import read_dataclass, write_errors, write_record
from gptlab_experiments.study.plan import JOB, PLAN


@dataclass(frozen=True)
class _Lender:
    salt: str = ""
    """It ends the names of the runs that --fresh has not set aside."""


class OtherStudies:
    def __init__(self, study: Path) -> None:
        # Any other folder, such as /tmp, may hold the studies of strangers.
        own = Path(os.path.abspath(study))  # noqa: PTH100 (runs/ may be a link to another name)
        homes = [parent for parent in own.parents if parent.name == "runs"][:1]
        plans = [
            p for home in homes for depth in ("*", "*/*") for p in home.glob(f"{depth}/{PLAN}")
        ]
        self._salts: dict[Path, str] = {}
        for plan in plans:
            with suppress(GptlabError):  # a damaged study is no concern of this one
                self._salts[plan.parent] = read_dataclass(_Lender, plan).salt
        self._salts.pop(own, None)

    def find(self, key: str) -> Run | None:
        # Whoever passed --fresh had reason to doubt the others.
        for study, salt in sorted(self._salts.items(), key=lambda item: (not item[1], item[0])):
            for path in (study / "runs").glob(f"*-{glob.escape(key + salt)}"):
                with suppress(GptlabError):
                    if (run := Run(path)).files.has_ended():
                        return run
        return None


def copy_run(run: Run, place: RunFolder, record: RunRecord) -> None:
    """So that each study stands alone. Its W&B log stays with the study that trained it."""
    shutil.rmtree(place.path, ignore_errors=True)  # at most the log of a start that failed
    with (
        write_errors(place.path),
        tempfile.TemporaryDirectory(".partial", ".", place.path.parents[1]) as scratch,
    ):
        left_out = shutil.ignore_patterns("wandb*", ".*", JOB, "checkpoint*")
        copy = RunFolder(
            shutil.copytree(run.folder, Path(scratch, "run"), symlinks=True, ignore=left_out)
        )
        write_record(copy.config, record)
        place.path.parent.mkdir(exist_ok=True)
        copy.path.rename(place.path)
