"""Downloading from the Hugging Face hub and from URLs. A cached file needs no network."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from gptlab.config.schema import HUB
from gptlab.support.console import format_bytes, note
from gptlab.support.errors import GptlabError, first_line
from gptlab.support.files import (
    atomic_write,
    cache_dir,
    file_hash,
    fingerprint,
    read_dataclass,
    write_record,
)

_TIMEOUT = 10
"""The seconds without a response after which a server counts as unreachable."""
_LISTING_TIMEOUT = 30
"""Longer, since the hub may have to look up the sizes of tens of thousands of files."""
_SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
_SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def download_tiny_shakespeare() -> Path:
    """Return the local path of the tiny Shakespeare text, downloading it unless it is cached."""
    path = cache_dir() / "downloads" / "tinyshakespeare.txt"
    url = os.environ.get("GPTLAB_TINYSHAKESPEARE_URL", _SHAKESPEARE_URL)
    try:
        download_verified([url], _SHAKESPEARE_SHA256, path)
    except DownloadError as error:
        raise GptlabError(f"{error}\nDownload it in another way, and pass --data FILE.") from None
    return path


class DownloadError(GptlabError):
    """No URL gave the expected file. The message has a line for each, and no remedy."""


def download_verified(urls: Sequence[str], sha256: str, path: Path) -> None:
    """Download a file to `path` from the first URL that gives this hash, unless it is there."""
    if path.is_file() and file_hash(path) == sha256:
        return
    import requests

    failures = []
    for url in urls:
        note(f"Downloading {url}")
        try:
            response = requests.get(url, timeout=_TIMEOUT)
        except requests.RequestException as error:
            failures.append(f"{urlsplit(url).netloc} cannot be reached ({type(error).__name__}).")
            continue
        if not response.ok:
            failures.append(f"{url} returned HTTP status {response.status_code}.")
        elif hashlib.sha256(response.content).hexdigest() != sha256:
            failures.append(f"{url} returned a file with the wrong SHA-256 hash.")
        else:
            with atomic_write(path) as partial:
                partial.write_bytes(response.content)
            return
    raise DownloadError("\n".join(failures))


@dataclass(frozen=True)
class Commit:
    """One version of a data set on the Hugging Face hub, with the names of its files."""

    repository: str
    sha: str
    files: list[str]
    sizes: dict[str, int] = field(default_factory=dict)
    """The bytes of each file, if the hub gave them."""
    configs: list[str] = field(default_factory=list)
    """The names of the separate corpora that the data set's card lists."""

    def describe_size(self, files: Iterable[str]) -> str:
        """Return the total size of some of the files, as " (3 GB)", or "" if it is not known."""
        total = sum(self.sizes.get(file, 0) for file in files)
        return f" ({format_bytes(total)})" if total else ""

    def is_downloaded(self, file: str) -> bool:
        """Return whether one of this commit's files is in the local cache."""
        import huggingface_hub

        path = huggingface_hub.try_to_load_from_cache(
            self.repository, file, revision=self.sha, repo_type="dataset"
        )
        return isinstance(path, str)

    def download(self, file: str) -> Path:
        """Return the local path of one of this commit's files, downloading it unless cached."""
        import huggingface_hub

        with _hub_errors(f"{self.repository}/{file}"):
            return Path(
                huggingface_hub.hf_hub_download(
                    self.repository, file, repo_type="dataset", revision=self.sha
                )
            )


def resolve_data_set(name: str) -> tuple[Commit, str]:
    """Return the commit that hf:OWNER/NAME[@REVISION][/SUBSET] names, and its SUBSET or ""."""
    match = re.fullmatch(rf"{HUB}([^/]+/[^/@]+)(?:@([^/]+))?(/.*)?", name)
    if not match:
        raise GptlabError(f"A data set is named {HUB}OWNER/NAME[@REVISION], not {name!r}.")
    repository, revision, subset = match.groups(default="")
    return _resolve_commit(repository, revision or "main"), subset.strip("/")


def pinned(name: str) -> str:
    """Return a hub data set's name with its commit hash, so that it always means the same text."""
    commit, subset = resolve_data_set(name)
    return f"{HUB}{commit.repository}@{commit.sha}/{subset}".rstrip("/")


def unpinned(name: str) -> str:
    """Return a hub data set's name without its @REVISION, and any other name unchanged."""
    return re.sub("@[^/]+", "", name, count=1) if name.startswith(HUB) else name


def _resolve_commit(repository: str, revision: str) -> Commit:
    """Return the commit that a revision points to, or the last one seen if the hub is unreachable.

    A commit hash that has been seen before needs no request.
    """
    cached = None
    with suppress(GptlabError):  # the file is missing or damaged
        cached = read_dataclass(Commit, _commit_cache_path(repository, revision))
    if cached and cached.sha == revision:
        return cached
    import huggingface_hub

    try:
        with _hub_errors(HUB + repository):
            info = huggingface_hub.HfApi().dataset_info(
                repository, revision=revision, timeout=_LISTING_TIMEOUT, files_metadata=True
            )
    except GptlabError:
        if not cached:
            raise
        note(f"The hub did not respond. Using {repository} as last seen, at {cached.sha[:8]}.")
        return cached
    files = info.siblings or []
    configs = (info.card_data.get("configs") if info.card_data else None) or []
    commit = Commit(
        repository,
        str(info.sha),
        [file.rfilename for file in files],
        {file.rfilename: file.size for file in files if file.size is not None},
        [str(each.get("config_name") if isinstance(each, dict) else each) for each in configs],
    )
    for name in (commit.sha, revision):
        write_record(_commit_cache_path(repository, name), commit)
    return commit


def _commit_cache_path(repository: str, revision: str) -> Path:
    """Return the path of the file that remembers which commit a revision pointed to."""
    return cache_dir() / "hub" / f"{fingerprint(repository, revision)}.json"


def model_file(name: str, file: str) -> Path | None:
    """Download a file of the model `name`, such as hf:OWNER/NAME. None if the model lacks it."""
    import huggingface_hub
    from huggingface_hub import errors

    repository = name.removeprefix(HUB)
    with _hub_errors(name):
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError:
            # The hub is unreachable, but its cache remembers a file that did not exist.
            if huggingface_hub.try_to_load_from_cache(repository, file) is None:
                raise
            return None


def hub_url(repository: str, name: str) -> str:
    """Return the URL of the file `name` in a model's repository, on HF_ENDPOINT if that is set."""
    import huggingface_hub

    return huggingface_hub.hf_hub_url(repository, name, endpoint=os.environ.get("HF_ENDPOINT"))


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    """Turn any error while getting `name` from the hub into a message with a remedy."""
    try:
        yield
    except Exception as error:  # the client's own errors, its HTTP library's and the system's
        reason = first_line(error)
        raise GptlabError(
            f"Cannot get {name} from the Hugging Face hub: {type(error).__name__}: {reason}\n"
            "Check the name and the connection. A private or gated one needs `hf auth login`."
        ) from error
