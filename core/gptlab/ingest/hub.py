"""Files on the Hugging Face hub. Once they are here, the network is not needed again."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gptlab.config.schema import HUB
from gptlab.ingest.downloads import TIMEOUT
from gptlab.support.console import note
from gptlab.support.errors import GptlabError
from gptlab.support.files import cache_dir, fingerprint, read_dataclass, write_record


@dataclass(frozen=True)
class Commit:
    repository: str
    sha: str
    files: list[str]

    def fetch(self, file: str) -> Path:
        import huggingface_hub

        with _using_hub(f"{self.repository}/{file}"):
            return Path(
                huggingface_hub.hf_hub_download(
                    self.repository, file, repo_type="dataset", revision=self.sha
                )
            )


def data_set(name: str) -> tuple[Commit, str]:
    """What hf:OWNER/NAME[@REVISION][/PART] stands for, and its PART."""
    if not (match := re.fullmatch(rf"{HUB}([^/]+/[^/@]+)(?:@([^/]+))?(/.*)?", name)):
        raise GptlabError(f"A data set is named {HUB}OWNER/NAME[@REVISION], not {name!r}.")
    return _commit(match[1], match[2] or "main"), (match[3] or "").strip("/")


def pinned(name: str) -> str:
    """A --data with its commit, so that it is the same text after the data set has moved on."""
    commit, part = data_set(name)
    return f"{HUB}{commit.repository}@{commit.sha}/{part}".rstrip("/")


def unpinned(name: str) -> str:
    return re.sub("@[^/]+", "", name, count=1) if name.startswith(HUB) else name


def _commit(repository: str, revision: str) -> Commit:
    def note_of(name: str) -> Path:
        return cache_dir() / "hub" / f"{fingerprint(repository, name)}.json"

    known = None
    with suppress(GptlabError):  # absent, or damaged since
        known = read_dataclass(Commit, note_of(revision))
    if known and known.sha == revision:
        return known
    import huggingface_hub

    try:
        with _using_hub(HUB + repository):
            info = huggingface_hub.HfApi().dataset_info(
                repository, revision=revision, timeout=TIMEOUT
            )
    except GptlabError:
        if not known:
            raise
        note(f"The hub gave no answer, so this is {repository} as last seen, at {known.sha[:8]}.")
        return known
    commit = Commit(repository, str(info.sha), [file.rfilename for file in info.siblings or []])
    for name in (commit.sha, revision):
        write_record(note_of(name), commit)
    return commit


def model_file(name: str, file: str) -> Path | None:
    """Of hf:OWNER/NAME. None if it has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    repository = name.removeprefix(HUB)
    with _using_hub(name):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # Offline. The cache has a mark for a file that was once found not to exist.
            if huggingface_hub.try_to_load_from_cache(repository, file) is None:
                raise
            return None


def hub_url(repository: str, name: str) -> str:
    import huggingface_hub

    return huggingface_hub.hf_hub_url(repository, name, endpoint=os.environ.get("HF_ENDPOINT"))


@contextmanager
def _using_hub(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own, its HTTP library's and the system's
        reason = str(error).strip().partition("\n")[0]
        raise GptlabError(
            f"Cannot get {name} from the Hugging Face hub: {type(error).__name__}: {reason}\n"
            "Check the name and the connection. A private or gated one needs `hf auth login`."
        ) from error
