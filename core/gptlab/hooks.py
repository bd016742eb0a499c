"""The two hooks that a plugin can implement. GPT-2's own parts arrive through the first."""

import pluggy

from gptlab.events import Listener
from gptlab.registry import Variant

hookspec = pluggy.HookspecMarker("gptlab")
hookimpl = pluggy.HookimplMarker("gptlab")


@hookspec
def gptlab_variants() -> list[Variant]:
    """The variants that this plugin offers."""
    raise NotImplementedError


@hookspec
def gptlab_listeners() -> list[Listener]:
    """Listeners for one run's training events. Called anew for every run."""
    raise NotImplementedError
