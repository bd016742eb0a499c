"""import-linter holds each package's order. This holds that no package goes without one."""

import tomllib

from helpers import ROOT


def test_every_package_has_an_exhaustive_order():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"]
    ordered = {c["containers"][0] for c in contracts["contracts"] if c.get("exhaustive")}
    packages = {
        ".".join(file.parent.relative_to(ROOT / top).parts)
        for top in ("core", "experiments")
        for file in (ROOT / top).rglob("*.py")
    }
    assert packages == ordered
