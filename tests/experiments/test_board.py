"""`run-exp board`: the listing, its formats, its page in a real browser, and W&B's table."""

import csv
import dataclasses
import io
import json
import shutil
from pathlib import Path

import pytest

from gptlab.model import Cost
from gptlab_experiments.board.champions import promote
from gptlab_experiments.board.checking import Checked
from gptlab_experiments.board.plot import plot_progress
from gptlab_experiments.board.records import Board, Champion, Entry
from gptlab_experiments.study.plan import ArmDefinition
from gptlab_experiments.study.report.dashboard import build_workspace
from gptlab_experiments.study.results import Comparison, Forecast
from helpers import process
from helpers.ideas import SETTINGS, activation, boost
from helpers.servers import Wandb

HOSTILE = '=1+1 | </pre><script>document.title=\'x\'</script> $_ """\n猫'
IDEAS = [
    ("mild", "discard", 0.004),
    (HOSTILE, "invalid", None),
    ("good", "keep", -0.06),
    ("awful", "discard", 10.5),
    ("best", "keep", -0.2),
    ("maybe", "unsure", -0.03),
    ("bad", "discard", 2.0),
]
RANKED = ["best", "good", "maybe", "mild", "bad", "awful", HOSTILE]


@pytest.fixture
def board():
    """A board of the IDEAS, on which `best` has been promoted."""
    board = Board(Path("runs/board"))
    checked = Checked(ArmDefinition("a", "baseline", [], []), "", {}, [], Cost(1, 1, 1, 1), False)
    for number, (name, decision, delta) in enumerate(IDEAS, start=1):
        source = f"try-0001/ideas/idea-{number:04}/idea.py"
        (board.folder / source).parent.mkdir(parents=True)
        (board.folder / source).write_text(f"# the source of {name}\n", encoding="utf-8")
        comparison = delta and Comparison(
            arm=name, control="baseline", vary=None, metric="val_loss", seeds=4, caveats=[],
            table=0, margin=0.02, delta=delta, lr=0.01,
        )  # fmt: skip
        if decision == "keep":
            comparison.ci, comparison.caveats = (delta - 0.01, delta + 0.01), ["a caveat"]
            comparison.forecast = Forecast(delta / 2, (delta, -0.01), "helps", "It helps.")
        entry = Entry(number, "try-0001", name, 0, name, "", source=[source], checked=checked)
        found = {"decision": decision, "reason": f"Because {name}.", "comparison": comparison}
        board.add(dataclasses.replace(entry, **found))
    promote(board, Champion(0, "baseline", "", checked, ""), board.entries[4])
    return board


def test_ideas_are_ranked_and_followed_by_the_champions(board, cli):
    answer = cli("board", json=True).ok().json
    assert [idea["arm"] for idea in answer["ideas"]] == RANKED
    assert [idea["arm"] for idea in answer["ideas"] if idea["promoted"]] == ["best"]
    (champion,) = answer["champions"]
    assert (champion["entries"], champion["delta"]) == ([5], -0.2)
    assert Path(answer["champion"]).is_file() and answer["champion"] == champion["file"]
    assert cli("board", "runs", json=True).ok().json == answer
    shown = cli("board").ok().out
    assert shown.index("keep, promoted") < shown.index("awful") < shown.index("Champions")


def test_an_entry_is_shown_with_its_source_by_number_or_name(board, cli):
    for name in ("3", "#3", "good"):
        shown = cli("board", show=name).ok().out
        assert all(text in shown for text in ("Because good.", "a caveat", "# the source of good"))
    (text,) = cli("board", show=1, json=True).ok().json["source_text"].values()
    assert text == "# the source of mild\n"
    cli("board", show="goof").refused("Did you mean good?")
    cli("board", "good").refused("--show")


def test_a_board_from_elsewhere_shows_no_file_of_this_machine(board, cli):
    Path("secret.py").write_text("private", encoding="utf-8")
    board.add(dataclasses.replace(board.entries[0], source=["../../secret.py"]))
    assert cli("board", show=1, json=True).ok().json["source_text"] == {}


def test_each_format_keeps_names_as_text_and_caveats_with_their_row(board, cli):
    rows = list(csv.DictReader(io.StringIO(cli("board", format="csv").ok().out)))
    assert (float(rows[0]["high"]), rows[0]["caveats"]) == (-0.19, "a caveat")
    assert rows[-1]["arm"].startswith("'=1+1")
    markdown, latex = (cli("board", format=name).ok().out for name in ("md", "latex"))
    assert r"\| \</pre\>" in markdown and r"\textbar{} \textless{}/pre" in latex
    assert all("a caveat" in text and "baseline+best" in text for text in (markdown, latex))


def test_a_hostile_name_stays_text_in_a_champions_file(board):
    entry = dataclasses.replace(board.entries[2], arm=HOSTILE[25:])
    champion = promote(board, dataclasses.replace(board.champions[0], name="a"), entry)
    exec((board.folder / champion.file).read_text(encoding="utf-8"), names := {})
    assert names["experiment"].name == f"a+{HOSTILE[25:]}"


def test_an_empty_board_says_so(cli):
    assert cli("board", json=True).ok().json["ideas"] == []
    assert "No idea has been tried" in cli("board").ok().out
    cli("board", html=True).refused("No idea has been tried")
    assert not Path("runs").exists()


def test_the_plot_has_every_attempt_and_ends_at_the_champion(board):
    (axes,) = plot_progress(board).axes
    *attempts, champion = axes.lines
    assert sorted(x for line in attempts for x in line.get_xdata()) == [1, 2, 3, 4, 5, 6, 7]
    assert champion.get_ydata()[[0, -1]].tolist() == [0, -0.2]


@pytest.mark.long
@pytest.mark.draws
def test_the_page_sorts_and_filters_in_a_browser(board, cli):
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not chromium:
        pytest.skip("neither chromium nor google-chrome is on the PATH")
    path = Path(cli("board", html=True, json=True).ok().json["html"]).absolute()
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: sent.url == path.as_uri() or problems.append(sent.url))
        page.goto(path.as_uri())

        def names():
            return page.locator(".idea:visible").all_text_contents()

        assert (names(), page.title()) == (RANKED, "Board of 7 ideas")
        assert page.locator("img").evaluate("image => image.naturalWidth") > 500
        for _ in "12":
            page.get_by_role("button", name="Δ").click()
        assert names() == [*RANKED[-2::-1], HOSTILE]  # by number, and with no value last
        page.get_by_role("button", name="#").click()
        assert names() == [name for name, *_ in IDEAS]
        page.get_by_label("Decision").select_option("discard")
        assert names() == ["mild", "awful", "bad"]
        page.get_by_label("Find").fill("because AWF")
        assert (names(), page.locator("#count").inner_text()) == (["awful"], "1 of 7")
        page.locator("summary:visible").click()
        assert page.locator("pre:visible").inner_text().strip() == "# the source of awful"
        assert not problems
    assert cli("board", "--html", "page.html", json=True).ok().json["html"] == "page.html"


@pytest.mark.long
def test_wandb_gets_the_table_that_the_dashboard_shows_and_no_path(corpus):
    ideas = [boost("rare", b"Q"), activation("crashes", "1 / 0"), f"dat={corpus}"]
    with Wandb() as server:
        answer = (
            process("try", *ideas, **SETTINGS, data=corpus, json=True, env=server.env).ok().json
        )
    workspace = build_workspace("team", "gptlab")
    (panel,) = next(section for section in workspace.sections if section.name == "Board").panels
    (id,) = (id for id, run in server.runs.items() if run["jobType"] == "summary")
    (file,) = Path("runs/board/wandb").glob(
        f"*/files/{server.history[id][0][panel.table_name]['path']}"
    )
    table = json.loads(text := file.read_text(encoding="utf-8"))
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["delta"] for row in rows] == [idea["delta"] for idea in answer["ideas"]]
    assert server.config(id)["study_phase"] in workspace.runset_settings.filters
    assert corpus.parent.name not in text and "ideas" not in text
