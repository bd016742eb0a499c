"""`run-exp try`, with its checks and runs in this process."""

import json
import shlex
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from scipy.stats import t

import gptlab
from gptlab_experiments.board import judging
from gptlab_experiments.board.records import Board
from gptlab_experiments.study.launch.scheduler import Scheduler
from helpers import ROOT, prose
from helpers.ideas import (
    BODY_LINE,
    CLASS_LINE,
    SETTINGS,
    TOP_LINE,
    activation,
    boost,
    decisions,
    history,
    write,
)
from helpers.protocols import write_protocol

pytestmark = pytest.mark.long
VOWELS, SPACE, RARE = b"aeo", b" ", b"QXZ"


@pytest.fixture
def attempt(cli, corpus, trained, unchecked):
    def run(*arms, **flags):
        flags = SETTINGS | {"data": corpus, "json": True} | flags
        return cli(
            "try", *arms, **{key: value for key, value in flags.items() if value is not None}
        )

    return run


def entries():
    return Board(Path("runs/board")).entries


def runs(phase):
    found = (gptlab.Run(path.parent) for path in Path("runs").glob("board/*/runs/*/config.json"))
    return [run for run in found if run.record.study_phase == phase]


def test_the_real_gain_is_kept_and_no_bad_idea_costs_it_anything(attempt, trained):
    ideas = [
        activation("leaks", "hidden = hidden + hidden.mean(-2, keepdim=True)"),
        activation("crashes", "1 / 0"),
        activation("exits", top="sys.exit(0)"),
        activation("lacks", top="import no_such_library"),
        activation("same", top="print('noise'); os.system('echo noise')"),
        write("broken", "import gptlab\nexperiment = (\n"),
        write("script", "open('ran.txt', 'w')\n"),
        write("numbered", "import gptlab\nexperiment = gptlab.Experiment(17, pos='rope')\n"),
        boost("vowels", VOWELS),
        boost("rare", RARE),
        boost("nan", RARE, "float('nan')"),
    ]
    answer = attempt(*ideas, "norm=rmsnrom", "seed=3", "protocol=quick", "placebo").ok().json
    found = decisions(answer)
    assert [arm for arm in found if found[arm] != "invalid"] == [
        "same",
        "vowels",
        "rare",
        "placebo",
    ]
    assert [arm for arm in found if found[arm] in ("keep", "unsure")] == ["vowels"]
    assert (answer["champion"], answer["runs_trained"]) == ("baseline", len(trained))
    by_arm = {idea["arm"]: idea for idea in answer["ideas"]}
    for arm, phrases in {
        "leaks": ["depends on later tokens", f"leaks.py, line {CLASS_LINE}"],
        "crashes": ["ZeroDivisionError", f"crashes.py:{BODY_LINE}"],
        "exits": ["SystemExit", f"line {TOP_LINE}"],
        "lacks": ["no_such_library", f"line {TOP_LINE}"],
        "broken": ["SyntaxError", "line 2"],
        "script": ["must set `experiment"],
        "norm=rmsnrom": ["Did you mean rmsnorm?"],
        "same": ["changes nothing"],
        "nan": ["NaN", "from the first step"],
    }.items():
        assert all(phrase in by_arm[arm]["reason"] for phrase in phrases), by_arm[arm]["reason"]
    assert not Path("ran.txt").exists()
    assert [len(by_arm[arm]["runs"]) for arm in ("leaks", "same", "rare")] == [0, 1, 1]
    assert by_arm["rare"]["delta"] > 0 and by_arm["rare"]["ci"] is None


def test_a_confirmation_has_seeds_and_text_of_its_own_and_the_boards_interval(attempt):
    first, second = (
        attempt(boost(n, x)).ok().json["ideas"][0] for n, x in [("a", VOWELS), ("b", SPACE)]
    )
    chose, confirmed = [*runs("screening"), *runs("other-rate")], runs("main")
    for trait in (lambda run: run.settings["seed"], lambda run: run.record.data.val.fingerprint):
        assert not {*map(trait, chose)} & {*map(trait, confirmed)}
    losses = {(run.record.arm, run.settings["seed"]): run.outcome.val_loss for run in confirmed}
    seeds = {name: sorted(seed for arm, seed in losses if arm == name) for name in "ab"}
    assert not {*seeds["a"]} & {*seeds["b"]}
    screened = {(r.record.arm, r.settings["seed"]): r.outcome.val_loss for r in runs("screening")}
    # 5 analyses, of the shares 10 / (10 · 11) and about 10 / (11 · 12).
    for idea, count in ((first, 5 * 11), (second, 5 * 14)):
        deltas = [losses[idea["arm"], s] - losses["baseline", s] for s in seeds[idea["arm"]]]
        earlier = [screened[idea["arm"], s] - screened["baseline", s] for s in range(4)]
        error = max(stdev(deltas), stdev(earlier)) / len(deltas) ** 0.5
        expected = t.interval(1 - 0.05 / count, len(deltas) - 1, fmean(deltas), error)
        assert (idea["decision"], idea["ci"]) == ("keep", pytest.approx(expected))


def test_a_repeat_costs_nothing_and_a_comment_buys_nothing(attempt, trained):
    ideas = [boost("vowels", VOWELS), boost("rare", RARE), activation("crashes", "1 / 0"), "rope"]
    first = attempt(*ideas).ok().json
    before, count = history(), len(trained)
    text = Path(ideas[0]).read_text(encoding="utf-8")
    write("vowels", '"""Once more."""\n' + text.replace("= 2.0", "=  2.0  # please"))
    copy = write("copy", f"\ufeff# A copy.\r\n{text}")
    again = attempt(*ideas, copy, seed=7).ok().json
    assert again["ideas"] == [*first["ideas"], first["ideas"][0] | {"arm": "copy"}]
    assert (again["runs_trained"], len(trained), history()) == (0, count, before)

    edited = attempt(boost("vowels", VOWELS, amount=2.5)).ok().json
    assert edited["ideas"][0]["number"] == 5
    assert [each.confirmation.number for each in entries() if each.confirmation] == [1, 2]
    assert history().items() > before.items()
    assert attempt(ideas[1], width=24).ok().json["runs_trained"] == 2  # another champion
    assert attempt(ideas[1], fresh=True).ok().json["runs_trained"] == 2


def test_an_idea_is_new_when_a_file_that_it_loads_has_changed(attempt):
    amount = "float((__import__('pathlib').Path(__file__).parent / 'amount.txt').read_text())"
    for folder, value in (("a", "-1"), ("b", "-2"), ("c", "-1")):
        shutil.copy(boost("idea", VOWELS, amount), Path(folder).mkdir() or folder)
        Path(folder, "amount.txt").write_text(value, encoding="utf-8")

    def numbers(*arms, **flags):
        return [idea["number"] for idea in attempt(*arms, **flags).ok().json["ideas"]]

    assert numbers("a/idea.py", "b/idea.py", "c/idea.py") == [1, 2, 1]
    Path("a/amount.txt").write_text("-3", encoding="utf-8")
    assert numbers("a/idea.py", "b/idea.py", "c/idea.py") == [3, 2, 1]
    assert sorted(each.delta for each in entries()) == [each.delta for each in entries()]
    plugins = [boost(name, RARE, amount, "mine") for name, amount in (("v1", 1), ("v2", 2))]
    assert [numbers("lm-head=mine", plugin=each) for each in plugins * 2] == [[4], [5], [4], [5]]


def test_the_best_is_promoted_first_and_the_others_must_beat_it(attempt, cli, corpus):
    ideas = [boost("vowels", VOWELS), boost("same", VOWELS, 1.0), boost("space", SPACE, 5.0)]
    alone = attempt(*ideas).ok().json
    assert [idea["decision"] for idea in alone["ideas"]] == ["keep"] * 3
    answer = attempt(*ideas, promote=True).ok().json
    met = {idea["arm"]: idea["champion"] for idea in answer["ideas"]}
    order = [idea["arm"] for idea in sorted(alone["ideas"], key=lambda idea: idea["delta"])]
    assert [met[arm] for arm in order] == ["+".join(["baseline", *order[:n]]) for n in range(3)]
    promoted = [arm for arm in order if decisions(answer)[arm] == "keep"]
    assert len(promoted) >= 2

    flags = SETTINGS | {"data": corpus, "json": True}
    before = cli(answer["champion"], **flags).ok().json
    assert gptlab.Run(before["folder"]).settings["lm_head"] == "+".join(promoted)
    shutil.rmtree("ideas")
    moved = shutil.copytree(Path(answer["champion"]).parent, "elsewhere")
    file = Path(moved, Path(answer["champion"]).name)
    assert cli(file, **flags).ok().json["val_loss"] == before["val_loss"]
    ablated = cli("study", file, ablate=True, seeds=1, **flags).ok().json["comparisons"]
    assert [each["arm"] for each in ablated] == [f"without {name}" for name in promoted]
    assert attempt("placebo").ok().json["champion"] == answer["champion"]


def test_an_edited_idea_leaves_the_champion_alone_until_it_beats_it(attempt):
    first = attempt(boost("idea", VOWELS, 1.0), promote=True).ok().json
    before = history(Path(first["champion"]).parent)
    again = attempt("ideas/idea.py", promote=True).ok().json
    assert (again["ideas"], again["champion"]) == (first["ideas"], first["champion"])
    (worse,) = attempt(boost("idea", VOWELS, 0.5), promote=True).ok().json["ideas"]
    assert (worse["decision"], worse["delta"] > 0) == ("discard", True)
    assert "replaces idea.py" in worse["caveats"][0]
    better = attempt(boost("idea", VOWELS, 2.0), promote=True).ok().json
    (copy,) = Path(better["champion"]).parent.glob("*/idea.py")
    assert "= 2.0" in copy.read_text(encoding="utf-8")
    assert history(Path(first["champion"]).parent) == before


def test_a_champion_of_built_in_variants_stands_by_itself_and_exports(attempt, cli, corpus):
    write_protocol({}, optimizer="muon", lr=1e-30, min_lr=0, init_std=0.15, steps=1)
    flags = {"data": corpus, "protocol": "lab.py", "promote": True, "json": True}
    answer = cli("try", "init-std=0.02,muon-momentum=0.5", against="ffn=gelu", **flags).ok().json
    run = cli(answer["champion"], data=corpus, steps=1, width=16, layers=1, json=True).ok().json
    settings = gptlab.Run(run["folder"]).settings
    assert (settings["optimizer"], settings["muon_momentum"]) == ("muon", 0.5)
    cli("export", run["folder"], "exported").ok()
    for command in (["export", "again"], ["sample"], ["eval"]):
        refusal = cli(command[0], answer["champion"], *command[1:])
        refusal.refused("has no weights", f"run-exp {shlex.quote(answer['champion'])}")


def test_against_starts_a_line_that_later_commands_continue(attempt):
    def champion(*arms, **flags):
        return attempt(*arms, **flags).ok().json["champion"]

    assert champion("placebo", against="rope") == champion("placebo") == "rope"
    promoted = champion(boost("vowels", VOWELS), against="rope", promote=True)
    assert "pos='rope'" in Path(promoted).read_text(encoding="utf-8")
    assert champion("placebo", against="rope") == champion("placebo") == promoted
    assert champion("placebo", against="baseline") == "baseline"
    back = attempt("placebo", against=promoted).ok().json
    assert (back["champion"], back["runs_trained"]) == (promoted, 0)
    leaks = activation("leaks", "hidden = hidden.flip(-2)")
    attempt("placebo", against=leaks).refused("cannot be the champion", "later tokens")
    in_training = activation("peeks", "hidden = hidden.flip(-2) if self.training else hidden")
    assert champion("placebo", against=in_training).endswith("peeks.py")


@pytest.mark.parametrize(
    ("champion", "idea", "joined"),
    [
        ("gqa+gated", "window", "gqa+gated+window"),
        ("gated", "gqa", "gqa+gated"),
        ("gqa+gated", "mha", "mha"),
    ],
)
def test_an_ideas_modifiers_stack_on_the_champions(champion, idea, joined, attempt):
    (found,) = attempt(f"attn={idea}", against=f"attn={champion}").ok().json["ideas"]
    assert gptlab.Run(found["runs"][0]).settings["attn"] == joined


def test_a_plain_plugin_selects_its_variants(attempt):
    files = [ROOT / "docs" / "ideas" / name for name in ("dense.py", "schedule_free.py")]
    found = attempt(*files, layers=2).ok().json["ideas"]
    dense, free = (gptlab.Run(idea["runs"][0]).settings for idea in found)
    assert (dense["block"], free["optimizer"], free["schedule"]) == (
        "dense",
        "schedule-free",
        "flat",
    )


def test_an_idea_that_the_champion_has_since_replaced_competes_again(attempt):
    attempt(boost("idea", VOWELS, 1.0), promote=True).ok()
    attempt(boost("idea", VOWELS, 2.0), promote=True).ok()
    reverted, placebo = attempt(boost("idea", VOWELS, 1.0), "placebo").ok().json["ideas"]
    assert (reverted["number"], reverted["decision"], placebo["caveats"]) == (3, "discard", [])


def test_a_champion_has_copies_of_the_flags_plugin_and_the_files_that_it_needs(
    attempt, cli, corpus
):
    Path("amount.txt").write_text("1", encoding="utf-8")
    amount = "float((__import__('pathlib').Path(__file__).parents[1] / 'amount.txt').read_text())"
    flags = {"plugin": activation("shared"), "ffn": "mine", "promote": True}
    answer = attempt(boost("vowels", VOWELS, amount), **flags).ok().json
    assert [path.name for path in Path(answer["champion"]).parent.glob("idea-*/**/*.*")] == [
        "amount.txt",
        "vowels.py",
    ]
    stacked = attempt("ffn=canon-c", **flags).ok().json["ideas"][0]
    assert [Path(file).name for file in stacked["source"]] == ["shared.py"]
    shutil.rmtree("ideas")
    Path("amount.txt").unlink()
    cli(answer["champion"], **SETTINGS, data=corpus).ok()


def test_under_match_a_champion_keeps_the_budget_that_it_was_confirmed_with(attempt):
    text = Path(boost("long", VOWELS)).read_text(encoding="utf-8")
    write("long", text.replace("plugins=", "batch_size=16, plugins="))
    start = write("start", "import gptlab\nexperiment = gptlab.Experiment('s', batch_size=8)")
    common = {"match": "tokens", "steps": 4, "batch_size": None}
    assert decisions(attempt("ideas/long.py", against=start, promote=True, **common).ok().json) == {
        "long": "keep"
    }
    attempt("placebo", **common).ok()
    assert {run.outcome.tokens for run in runs("screening")} == {4 * 8 * 8}


FASTER = """import gptlab
variant = gptlab.Variant("schedule", "faster", lambda spec: lambda step: 6)
experiment = gptlab.Experiment("faster", schedule="faster", plugins=[variant])
"""
FLAT = FASTER.replace("faster", "flat").replace(": 6", ": 1")


def test_a_higher_learning_rate_is_no_gain_even_in_disguise(attempt):
    flags = {"lr": 0.01, "steps": 2, "against": write("flat", FLAT)}
    typed, disguised = attempt("lr=0.02", write("faster", FASTER), **flags).ok().json["ideas"]
    assert typed["delta"] < -0.1  # at the champion's own rate, it would have won
    assert (typed["decision"], disguised["decision"]) == ("discard", "discard")
    assert "learning rate" in typed["reason"] and "learning rate" in disguised["reason"]
    assert disguised["control_lr"] > disguised["lr"] >= 0.01


def test_a_gain_from_more_flops_is_shown_as_such_and_match_removes_it(attempt):
    flags = {"lr": 0.03, "steps": 2}
    (longer,) = attempt("steps=8", **flags).ok().json["ideas"]
    assert (longer["decision"], longer["flops_ratio"]) == ("keep", 4)
    assert longer["only_from_flops"] and "comes only from" in longer["reason"]
    (matched,) = attempt("steps=8", match="flops", **flags).ok().json["ideas"]
    assert (matched["decision"], matched["delta"], matched["flops_ratio"]) == ("discard", 0, 1)


def test_an_idea_that_cannot_be_checked_for_leaks_is_never_kept(attempt):
    noisy = boost(
        "noisy", VOWELS, "2 + self.training * __import__('secrets').randbelow(10**7) / 1000"
    )
    answer = attempt(noisy, promote=True).ok().json
    assert (decisions(answer), answer["champion"]) == ({"noisy": "unsure"}, "baseline")
    assert "leaks could not tell" in answer["ideas"][0]["reason"]


def test_an_interrupted_confirmation_goes_on_with_its_share_and_seeds(attempt, monkeypatch):
    ideas = [boost("vowels", VOWELS), boost("space", SPACE)]
    expected = attempt(*ideas, out="undisturbed").ok().json

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(judging, "_confirmed_reason", stop)
        assert attempt(*ideas).code == 130
    spent = [entry.confirmation for entry in entries()]
    assert {entry.decision for entry in entries()} == {"unsure"}
    answer = attempt(*ideas).ok().json
    assert [entry.confirmation for entry in entries()] == spent
    assert [idea["ci"] for idea in answer["ideas"]] == [idea["ci"] for idea in expected["ideas"]]
    assert len([*Path("runs/board").glob("try-*")]) == 1


def test_a_share_does_not_pay_for_other_trials(attempt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(judging, "_confirmed_reason", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            attempt(boost("vowels", VOWELS))
    attempt("ideas/vowels.py", activation_checkpointing=True).ok()
    assert [entry.confirmation.number for entry in entries()] == [2]


def test_minutes_leave_the_rest_unsure_and_promote_nothing_yet(attempt, trained, monkeypatch):
    ideas = [boost("vowels", VOWELS), boost("space", SPACE)]
    with monkeypatch.context() as patch:
        is_late = property(lambda _: any(entry.decision == "keep" for entry in entries()))
        patch.setattr(Scheduler, "is_past_deadline", is_late)
        cut = attempt(*ideas, minutes=30, promote=True, jobs=1).ok().json
    assert (sorted(decisions(cut).values()), cut["champion"]) == (["keep", "unsure"], "baseline")
    assert set(decisions(attempt(*ideas).ok().json).values()) == {"keep"}
    assert len(trained) == len(set(trained))
    (late,) = attempt("rope", minutes=1e-6).ok().json["ideas"]
    assert (late["decision"], late["number"], len(entries())) == ("unsure", None, 2)


def test_an_interrupted_promotion_goes_on_with_the_ideas_that_it_names(
    attempt, trained, monkeypatch
):
    ideas = [boost("rare", RARE), boost("my vowels", VOWELS, variant="vowels")]
    ideas.append(boost("space", SPACE, 5.0))

    def stop_in_second_round(self, *arguments):
        if len(Board(Path("runs/board")).champions) > 1:
            raise KeyboardInterrupt
        return confirm(self, *arguments)

    confirm = judging.Judge._confirm
    with monkeypatch.context() as patch:
        patch.setattr(judging.Judge, "_confirm", stop_in_second_round)
        stopped = attempt(*ideas, promote=True)
    (line,) = (line for line in stopped.err.splitlines() if "ideas that are left" in line)
    left = shlex.split(line.partition(": ")[2])
    unfinished, count = entries()[-1], len(entries())
    assert (left, unfinished.arm, unfinished.is_final) == ([ideas[1]], "my vowels", False)

    trained.clear()
    (idea,) = attempt(*left, promote=True).ok().json["ideas"]
    assert (idea["number"], idea["promoted"], len(entries())) == (unfinished.number, True, count)
    assert entries()[-1].confirmation == unfinished.confirmation
    seeds = [int(name.rpartition("seed ")[2]) for name in trained]
    assert min(seeds) == unfinished.confirmation.first_seed, "it was screened again"


def test_proxy_is_the_default_and_gives_a_forecast(cli, corpus, trained):
    Path("text.txt").write_text(prose(20_000), encoding="utf-8")
    flags = {"data": "text.txt", "steps": 1, "lr": 1e-30, "eval_tokens": 64, "json": True}
    flags |= {"tokenizer": "byte", "batch_size": 2}
    (idea,) = cli("try", boost("vowels", VOWELS), **flags).ok().json["ideas"]
    assert {run.record.study_regime for run in runs("main")} == {"wide", "long", "deep", "gentle"}
    assert idea["forecast"]["call"] == "not-covered"
    assert "overrides the protocol's" in idea["forecast"]["sentence"]


def test_mistakes_are_refused_before_any_work(attempt, cli):
    attempt().refused("Name the ideas")
    attempt("ideas/*.py").refused("does not exist")
    attempt("rpoe").refused("Did you mean rope?")
    attempt("rope", seeds=3).refused("no option --seeds")
    assert not Path("runs").exists()
    attempt("rope", lr=1e9, steps=30).refused("The champion diverged")


def test_an_idea_that_names_a_task_is_pointed_to_study(attempt):
    (idea,) = attempt("task=mqar").ok().json["ideas"]
    assert (idea["decision"], idea["runs"]) == ("invalid", [])
    assert "For a task, use `run-exp study`" in idea["reason"]


def test_a_damaged_entry_stops_try_but_not_the_listing(attempt, cli):
    attempt("rope", "placebo").ok()
    max(Path("runs/board").glob("*/ideas/0001-*.json")).write_text("{", encoding="utf-8")
    attempt("swiglu").refused("is damaged", "Restore it")
    assert [idea["arm"] for idea in cli("board", json=True).ok().json["ideas"]] == ["placebo"]


def test_other_commands_point_from_a_boards_folders_to_try(attempt, cli, tiny):
    attempt("rope").ok()
    before = history()
    for words in (
        ["resume"],
        ["report"],
        ["study", "--out"],
        ["study", "baseline", "rope", "--out"],
    ):
        cli(*words, "runs/board/try-0001").refused("run-exp board runs/board")
    cli("baseline", **tiny).ok()
    assert "Skipped runs/board" in cli("compare", "runs").ok().err
    assert history() == before
    stored = [json.loads(text) for path, text in before.items() if path.suffix == ".json"]
    assert {each["format_version"] for each in stored} == {1}
