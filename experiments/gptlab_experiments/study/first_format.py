"""Finding the runs of a study that the first release stored.

Its keys covered all of gptlab's source, so no later version would arrive at them. They are made
again here from the fingerprints that the study recorded, since today's code trains the same bits.
The exceptions are bf16 on a CPU, and CUDA, which round otherwise; such runs are kept, and pairs
that mix the two sources say so.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gptlab import Variant
from gptlab.config import CORE_OPTIONS, Overrides, Registry, options_for
from gptlab.plugins import PluginRecord, library_versions
from gptlab.storage import RunRecord
from gptlab.support import file_hash, fingerprint
from gptlab.training import PreparedRun, resolve_device

_SHIPPED = {
    *("layernorm", "gelu", "learned", "mha", "prenorm", "adamw", "cosine", "rmsnorm", "swiglu"),
    *("relu2", "moe", "rope", "alibi", "none", "gqa", "postnorm", "no-residual", "muon", "wsd"),
}
_EDITED_SINCE = {
    "__init__.py": "cdd422acadd703e0130e7150489d81e1e0689bb11ade86705e4c597cfdfeb5e8",
    "moe.py": "bf29a5b364841e5fcaa42511f0da3f62f2d288700f843610d72ceb1c4a6d7763",
    "muon.py": "8fb3824a10dda9c5af0fa7694c14ad3a49481f96d8f968e9e2424fa4cec07f0f",
    "relu2.py": "9714ddb1c7abd92d4d308c97ba35b42d56b6c7846275de874c0784cb01dd1cda",
    "wsd.py": "3098472b1d9ada72efe09e5d2540dc11155001d6ac618d18c7d93325a8cfd152",
}
"""The hashes that these files of gptlab_variants had, when that package had one fingerprint."""


def added_variants(plugin: PluginRecord) -> list[tuple[str, str]]:
    """Those that a user had put among gptlab's own."""
    return [each for each in plugin.variants if plugin.name == "gptlab" and each[1] not in _SHIPPED]


def package_fingerprint(variant: Variant, registry: Registry) -> str:
    """What it would record today for one of those."""
    folder = Path(registry.origin(variant).path or "").parent
    hashes = {folder / name: old for name, old in _EDITED_SINCE.items()}
    shipped_since = {origin.path for origin in registry.overridable.values()}
    files = sorted(set(folder.rglob("*.py")) - shipped_since)
    return fingerprint([hashes.get(file) or file_hash(file) for file in files])


@dataclass
class FirstFormat:
    sources: dict[str, str | None]
    """What stood in its keys for `core`, `torch`, and each SLOT=NAME that came with gptlab."""
    settings: list[str]
    """Those of the core that it had."""
    code: dict[str, str]
    """The code that took the study over. An edit after that retrains, as in any study."""

    @classmethod
    def of(cls, runs: Sequence[RunRecord], plugins: Sequence[PluginRecord]) -> "FirstFormat":
        """`runs` end with the latest, and `plugins` are those of the study's last plan."""
        own = [
            p for p in (*(p for run in runs for p in run.plugins), *plugins) if p.name == "gptlab"
        ]
        sources = {f"{slot}={name}": p.source for p in own for slot, name in p.variants}
        sources |= {"core": runs[-1].source, "torch": runs[-1].versions["torch"]}
        return cls(sources, [key for key in runs[-1].options if key in CORE_OPTIONS], {})

    def key(self, prepared: PreparedRun, settings: Overrides, inputs: Mapping[str, str]) -> str:
        """Empty if the code has been edited."""
        config = prepared.config
        for variant in config.variants:
            name = f"{variant.slot}={variant.name}"
            if name in self.sources.keys() - self.code.keys() and variant.name not in _SHIPPED:
                is_same = package_fingerprint(variant, config.registry) == self.sources[name]
                self.code[name] = inputs[name] if is_same else "edited"
        code = {name: inputs[name] for name in inputs if name not in ("text", "weights")}
        code["torch"] = library_versions()["torch"]
        if [name for name in code if self.code.setdefault(name, code[name]) != code[name]]:
            return ""
        # It knew nothing of variants that are built by name, and had yet to derive the stride.
        named = config.registry.selected(config.given)
        known = {*self.settings, *(option.key for v in named for option in options_for(v))}
        options = config.registry.options
        settings = {
            key: config.given.get(key) if key == "stride" else value
            for key, value in settings.items()
            if key in known or config.given.get(key, options[key].default) != options[key].default
        }
        names = ["core", *(f"{variant.slot}={variant.name}" for variant in named)]
        # Nor of GPT-2's own part in a slot that came later.
        sources = [*filter(None, (self.sources.get(name) or inputs.get(name) for name in names))]
        then = sources, self.sources["torch"]
        text = prepared.corpus.describe()
        return fingerprint(
            settings, text, inputs.get("weights"), then, resolve_device(config.machine)
        )
