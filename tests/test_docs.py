"""The manual's commands, flags, code and links are true."""

import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import gptlab
from gptlab.config import flag
from gptlab.config.resolve import resolve
from gptlab.config.schema import SIZES
from gptlab.plugins import load_registry
from gptlab.training.loop import Loop
from gptlab_experiments.cli.dispatch import COMMANDS, parse
from gptlab_experiments.cli.training import train
from helpers import EXAMPLES, ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXT = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT[page], re.DOTALL)


def save_files(page):
    """A block that starts with a file's name is that file. Returns the other blocks."""
    scripts = []
    for code in blocks(page, "python"):
        if name := re.match(r"# (\w+\.py)\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")
        else:
            scripts.append(code)
    return scripts


def flags_of(*plugins):
    registry = load_registry(plugins)
    options = [
        o for command in (train, *COMMANDS.values()) for o in command.options(registry).values()
    ]
    return {flag(o.key) for o in options} | {flag(f"no_{o.key}") for o in options if o.kind is bool}


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    shutil.copytree(ROOT / "docs" / "ideas", "docs/ideas")
    (champion := Path("runs/board/champion-0002")).mkdir(parents=True)
    shutil.copy(
        ROOT / "experiments/gptlab_experiments/scripts/rope.py", champion / "baseline+rope.py"
    )
    save_files(page)
    for block in blocks(page, "sh"):
        for command in re.findall(
            r"(?:run-exp|-m gptlab_experiments) (.*)", block.replace("\\\n", "")
        ):
            assert callable(parse(shlex.split(command, comments=True)))


def test_every_flag_in_the_manual_exists_and_every_flag_is_in_the_manual():
    mentioned = set(re.findall(r"(?<![\w-])--[a-z][a-z-]*[a-z]\b(?!-)", "\n".join(TEXT.values())))
    save_files("plugins.md")
    with_examples = flags_of("sparse.py", EXAMPLES / "gated.py")
    of_other_tools = {
        "--help",
        "--nproc-per-node",
        "--nnodes",
        "--rdzv-endpoint",
        "--no-skip-online",
    }
    assert mentioned - with_examples - of_other_tools == set()
    ours = {flag for flag in flags_of() if not flag.startswith("--no-")}
    assert ours <= mentioned


def test_the_page_of_flags_is_what_the_options_say():
    page = runpy.run_path(ROOT / "docs" / "make_flags.py")["page"]()
    assert TEXT["flags.md"] == page, "run python docs/make_flags.py"


@pytest.mark.parametrize(("command", "first"), [([], "--data"), (["study"], "--protocol")])
def test_help_leads_with_a_few_flags_and_has_each_once(command, first, cli):
    shown = cli(*command, "--help").ok().out
    listed = re.findall(r"^  (--[\w-]+)", shown, re.MULTILINE)
    options = COMMANDS.get("".join(command), train).options(load_registry())
    assert (listed[0], sorted(listed)) == (first, sorted(map(flag, options)))
    assert shown.partition("to begin with:")[2].partition("\n\n")[0].count("\n  --") <= 10


def test_an_experiments_help_has_its_own_settings(cli):
    assert "--optimizer=muon" in cli("writer", "--help").ok().out


def test_the_workflow_runs_the_readmes_commands_on_three_systems():
    workflow = yaml.safe_load((ROOT / ".github/workflows/readme.yml").read_text(encoding="utf-8"))
    (job,) = workflow["jobs"].values()
    commands = [
        line.partition("#")[0].strip() for line in blocks("README.md", "sh")[0].splitlines()
    ]
    assert [step["run"] for step in job["steps"] if "run" in step] == commands
    systems = [name.partition("-")[0] for name in job["strategy"]["matrix"]["os"]]
    assert systems == ["ubuntu", "macos", "windows"]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
@pytest.mark.long
def test_code_runs(page, cli, tiny, registry):
    for script in save_files(page):
        exec(script, {"__name__": "__main__"})
    for file in Path().glob("*.py"):
        cli(
            file if "experiment =" in file.read_text(encoding="utf-8") else f"--plugin={file}",
            **tiny,
        ).ok()
    for settings in blocks(page, "toml"):
        resolve([tomllib.loads(settings)], registry)


def test_the_guides_plugin_passes_its_checks_and_logs_what_the_guide_says(cli, tiny):
    save_files("plugins.md")
    assert cli("check", plugin="sparse.py").ok().out == "sparse: 17 of 17 checks passed\n"
    run = gptlab.train(**tiny, plugins=["sparse.py"], ffn="sparse", sparse_penalty=0.1)
    assert 0 < run.metrics[0]["sparse/active/layer_0"] < 1
    assert "sharper: 17 of 17" in cli("check", "gqa+sharper", plugin="sharper.py").ok().out
    assert gptlab.train(**tiny, plugins=["watcher.py"]).metrics[0]["watcher/largest_gradient"] > 0


def test_the_readmes_idea_is_checked_by_its_file(cli):
    save_files("README.md")
    assert cli("check", "idea.py").ok().out == "silu: 17 of 17 checks passed\n"


def test_the_reference_names_the_api_the_sizes_and_what_a_run_writes(tiny):
    reference, run = TEXT["reference.md"], gptlab.train(**tiny)
    files = [path.name for path in run.folder.iterdir() if path.name != ".lock"]
    for name in [*gptlab.__all__, *run.summary, *run.metrics[-1], *files]:
        assert re.search(rf"[`.]{re.escape(name)}[`(]", reference), name
    for name, shape in SIZES.items():
        assert re.search(rf"`{name}`[^|]*\| " + r" \| ".join(map(str, shape)), reference)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", TEXT[page]):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", sorted(set(PAGES) - {"README.md"}))
def test_a_page_opens_with_a_command(page):
    assert re.match(r"# .*\n\n```sh\n(run-exp|python) ", TEXT[page])


def test_the_reading_order_has_every_file_that_a_step_enters_and_its_size(tiny, monkeypatch):
    core, entered, step = ROOT / "core" / "gptlab", set(), Loop._step

    def traced(*args):
        sys.setprofile(lambda frame, *_: entered.add(Path(frame.f_code.co_filename)))
        try:
            return step(*args)
        finally:
            sys.setprofile(None)

    monkeypatch.setattr(Loop, "_step", traced)
    gptlab.train(**tiny)
    sizes = dict(re.findall(r"\(\.\./core/gptlab/(\S+)\) \| (\d+) \|", TEXT["architecture.md"]))
    files = {path.relative_to(core).as_posix() for path in entered if path.is_relative_to(core)}
    assert sizes.keys() == files | {"listeners/wandb.py"}  # which this run has disabled
    for file, size in sizes.items():
        assert abs(len((core / file).read_bytes().splitlines()) - int(size)) <= 10, file


def test_the_files_that_the_architecture_names_exist():
    sources = [
        path.as_posix()
        for top in ("core", "variants", "experiments")
        for path in (ROOT / top).rglob("*.py")
    ]
    for name in re.findall(r"`([\w/]+\.py)`", TEXT["architecture.md"]):
        assert any(source.endswith(f"/{name}") for source in sources), name
