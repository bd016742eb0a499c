"""Fetching known files by their hash."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from gptlab.support.console import note
from gptlab.support.errors import GptlabError
from gptlab.support.files import atomic_write, cache_dir, file_hash

TIMEOUT = 10
"""Seconds of silence after which a server counts as unreachable."""

SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def tiny_shakespeare() -> Path:
    path = cache_dir() / "downloads" / "tinyshakespeare.txt"
    url = os.environ.get("GPTLAB_TINYSHAKESPEARE_URL", SHAKESPEARE_URL)
    download([url], SHAKESPEARE_SHA256, path, "Fetch it elsewhere and pass --data FILE.")
    return path


def download(urls: Sequence[str], sha256: str, path: Path, remedy: str) -> None:
    """Make sure that `path` has the file with this hash, trying each address in turn."""
    if path.is_file() and file_hash(path) == sha256:
        return
    import requests

    failures = []
    for url in urls:
        note(f"Downloading {url}")
        try:
            response = requests.get(url, timeout=TIMEOUT)
        except requests.RequestException as error:
            failures.append(f"{urlsplit(url).netloc} cannot be reached ({type(error).__name__}).")
            continue
        if not response.ok:
            failures.append(f"{url} answered {response.status_code}.")
        elif hashlib.sha256(response.content).hexdigest() != sha256:
            failures.append(f"{url} gave a file with the wrong SHA-256 hash.")
        else:
            with atomic_write(path) as partial:
                partial.write_bytes(response.content)
            return
    raise GptlabError("\n".join([*failures, remedy]))
