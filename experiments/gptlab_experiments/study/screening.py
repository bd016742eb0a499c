"""Checking outside plugins before a study spends hours on them."""

from collections.abc import Sequence

from gptlab import GptlabError
from gptlab.checks.runner import LEAKS, check_variant, foreign
from gptlab.config.schema import SHAPE
from gptlab.config.variants import Registry, options_for
from gptlab.support.console import note
from gptlab_experiments.study.design import Cell


def screen(cells: Sequence[Cell], registry: Registry) -> dict[str, list[str]]:
    """Caveats by arm. A leak stops the study, since it would win any comparison."""
    caveats: dict[str, list[str]] = {}
    seen = set()
    for cell in cells:
        settings = cell.request.config.settings()
        selected = registry.selected(settings)
        for variant in foreign(selected, registry):
            # As the arm has it: a leak may lie behind one option, or need another variant.
            keys = [
                key for key, option in registry.options.items() if option.slot and key in settings
            ]
            keys += [option.key for each in selected for option in options_for(each)]
            chosen = {key: settings[key] for key in keys}
            if (mark := (cell.name, variant, str(chosen))) in seen:
                continue
            seen.add(mark)
            note(f"Checking {variant.name}.")
            own = {key: settings[key] for key in SHAPE}
            # The arm's own heads, for which options such as the K/V heads were chosen.
            small = {"heads": own["heads"], "width": 8 * own["heads"]}
            small |= {"layers": min(own["layers"], 4), "context": max(4, min(own["context"], 256))}
            for finding in check_variant(variant, registry, chosen, [small, own]):
                if finding.status == "failed" and finding.check in LEAKS and not finding.raised:
                    raise GptlabError(
                        f"{variant.name} fails the leak check {finding.check!r}, so its loss would "
                        f"mean nothing.\n{finding.message}"
                    )
                if finding.status == "failed":
                    caveats.setdefault(cell.name, []).append(
                        f"{variant.name} fails the check {finding.check} (run-exp check)"
                    )
    return {name: list(dict.fromkeys(found)) for name, found in caveats.items()}
