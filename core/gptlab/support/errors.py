"""The errors that a user can act on."""

import difflib
import re
from collections.abc import Iterable


class GptlabError(Exception):
    """A mistake in what was asked for. The message names the cause and the remedy."""


class DamagedError(GptlabError):
    """A stored file is damaged, or was not written by gptlab."""


class FolderInUseError(GptlabError):
    """Another process holds a folder's lock."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the work, after everything needed to resume it was saved."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Return " Did you mean X?" for the valid name closest to `name`, or "" if none is close."""
    close = difflib.get_close_matches(name.lower(), list(valid), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def unknown_name_error(kind: str, name: str, valid: Iterable[str], remedy: str = "") -> GptlabError:
    """Return an error that rejects `name`, suggests a close match and lists the valid names."""
    names = list(valid)
    message = (
        f"Unknown {kind} {name!r}.{did_you_mean(name, names)}\nChoose from: {', '.join(names)}."
    )
    return GptlabError(f"{message}\n{remedy}".strip())


def short_list(names: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` names with commas, and count the rest, as in `a, b and 3 more`."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def list_grouped(names: Iterable[str]) -> str:
    """List parameters' names for a message, with a count for those that differ only in a number."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=[._])\d+", "", name), []).append(name)
    return ", ".join(
        f"{first} (and {len(rest)} like it)" if rest else first for first, *rest in groups.values()
    )


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, which may be empty."""
    return str(error).strip().partition("\n")[0]
