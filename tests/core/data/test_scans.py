"""Token files are read whole once, and again whenever they may have changed."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gptlab import GptlabError
from gptlab.data import pretokenized, scans
from helpers.corpora import load, write


def ids(*values):
    return np.array(values, "<u2").tobytes()


@pytest.fixture
def scanned(monkeypatch, tmp_path):
    """The names of the files that were read whole, once for each pass."""
    names = []

    def cached_scan(path, question, scan):
        return scans.cached_scan(path, question, lambda: names.append(path.name) or scan())

    monkeypatch.setattr(pretokenized, "cached_scan", cached_scan)
    monkeypatch.setenv("GPTLAB_CACHE", str(tmp_path / "cache"))
    return names


def wait_for_a_new_timestamp():
    Path("clock").touch()
    before = Path("clock").stat().st_mtime_ns
    while Path("clock").stat().st_mtime_ns == before:
        Path("clock").touch()


def edit_in_place(path):
    np.memmap(path, "<u2", "r+")[1] = 299


def overwrite_keeping_the_time(path):
    stat = path.stat()
    path.write_bytes(ids(97, 299, 256))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("edit", [edit_in_place, overwrite_keeping_the_time])
def test_an_unchanged_file_is_not_read_again_and_an_edited_one_is(edit, scanned, monkeypatch):
    folder = write({"train.bin": ids(5, 200, 7), "val.bin": ids(97, 98, 256)})
    monkeypatch.setattr(scans, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 10**10))
    first = load(folder, vocab_size=300).describe()
    assert (first.val.bytes, set(scanned)) == (2, {"train.bin", "val.bin"})
    scanned.clear()
    assert (load(folder, vocab_size=300).describe(), scanned) == (first, [])

    wait_for_a_new_timestamp()
    edit(Path(folder, "val.bin"))
    edited = load(folder, vocab_size=300).describe()
    assert (edited.val.bytes, set(scanned)) == (1, {"val.bin"})
    assert edited.fingerprint != first.fingerprint
    with pytest.raises(GptlabError, match="holds id 299"):
        load(folder)

    for entry in Path("cache/scans").iterdir():
        entry.write_bytes(entry.read_bytes().replace(b'"result": 1', b'"result": 9'))
    assert load(folder, vocab_size=300).describe() == edited


def test_a_file_that_was_written_a_moment_ago_is_not_remembered(scanned, monkeypatch):
    folder = write({"train.bin": ids(5, 200, 7)})
    written = Path(folder, "train.bin").stat().st_ctime_ns
    monkeypatch.setattr(scans, "time", SimpleNamespace(time_ns=lambda: written + 10**6))
    load(folder)
    scanned.clear()
    load(folder)
    assert scanned
