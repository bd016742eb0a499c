"""--task: the shipped tasks' sequences, a plugin's task, and studies that are judged by one."""

from pathlib import Path

import pytest
import scipy.stats
import torch
import torch.nn.functional as F

import gptlab
from gptlab import TaskSpec, Variant
from gptlab_experiments import load_study
from helpers import RUN_EXP, InterruptAt, finish, outcome_of, rows, start

SMALL = {"layers": 1, "width": 32, "batch_size": 4, "steps": 6, "eval_every": 2, "eval_tokens": 99}
ECHO = """
import torch

import gptlab


class Echo(gptlab.Task):
    settings = {"layers": 1, "width": 32, "context": 8, "vocab_size": 12, "steps": 12}
    metric, higher_is_better, margin = "first_right", True, 0.01

    def batch(self, count, generator):
        ids = torch.randint(self.spec.vocab_size, (count, self.spec.context), generator=generator)
        return ids, (ids + 1) % self.spec.vocab_size, (torch.arange(8) % 2 == 0).expand(count, -1)

    def metrics(self, logits, targets, mask):
        return {"first_right": logits[:, 0].softmax(-1).gather(1, targets[:, :1])[:, 0]}


@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("task", "echo", Echo)]
"""


def build(registry, name, context, vocab_size, **options):
    variant, spec = registry.get("task", name), TaskSpec(context=context, vocab_size=vocab_size)
    return variant.build(spec, variant.options(**options)) if options else variant.build(spec)


def as_lists(sequences):
    return zip(*(part.tolist() for part in sequences), strict=True)


@pytest.mark.parametrize(("context", "pairs"), [(32, 8), (35, 3)])
def test_mqar_asks_for_the_value_that_followed_each_key(context, pairs, registry):
    task = build(registry, "mqar", context, 20, pairs=pairs)
    for inputs, targets, mask in as_lists(task.batch(20, torch.Generator())):
        listed = inputs[: 2 * pairs]
        values = dict(zip(listed[::2], listed[1::2], strict=True))
        assert len(set(listed)) == 2 * pairs
        asked = [index for index in range(context) if mask[index]]
        assert asked == list(range(2 * pairs, context, 2))
        assert [targets[index] for index in asked] == [values[inputs[index]] for index in asked]
        assert inputs[1:] == targets[:-1]


def test_copy_trains_on_4_to_16_letters_and_tests_on_32(registry):
    task, generator = build(registry, "copy", 33, 28), torch.Generator()

    def lengths(sequences):
        for inputs, targets, mask in as_lists(sequences):
            separator = inputs.index(1)
            answer = [target for target, counts in zip(targets, mask, strict=True) if counts]
            assert (answer, mask.index(True)) == (inputs[1:separator], separator)
            assert inputs[1:] == targets[:-1]
            yield len(answer)

    assert set(lengths(task.batch(300, generator))) == set(range(4, 17))
    assert set(lengths(task.tests(5, generator)["2x"])) == {32}


def test_only_the_answers_count_in_training_and_validation(unchecked):
    ids = torch.arange(24).view(4, 6) % 7
    mask = torch.tensor([[0, 1, 1, 1, 0, 1], [1, 0, 0, 0, 0, 0]] * 2).bool()

    class Fixed(gptlab.Task):
        def batch(self, count, generator):
            order = torch.randperm(count, generator=generator) % 4
            return ids[order], ids.flip(1)[order], mask[order]

    settings = SMALL | {"context": 6, "eval_tokens": 24, "batch_size": 1, "grad_accum": 4}
    run = gptlab.train(
        **settings, lr=1e-12, task="fixed", plugins=[Variant("task", "fixed", Fixed)]
    )
    logits = torch.stack([run.load().logits(row) for row in ids.tolist()])
    loss = F.cross_entropy(logits[mask], ids.flip(1)[mask]).item()
    assert (run.metrics[0]["train/loss"], run.summary["val_loss"]) == pytest.approx((loss, loss))


def test_the_mean_loss_is_the_area_under_the_validation_curve(unchecked):
    run = gptlab.train(**SMALL | {"steps": 7, "eval_every": 3}, task="mqar")
    at_3, at_6, at_7 = (row["val/loss"] for row in run.metrics if "val/loss" in row)
    expected = (3 * at_3 + 3 * at_6 + at_7) / 7
    assert run.summary["task_scores"]["mean_loss"] == pytest.approx(expected)


def test_the_mean_loss_is_of_the_whole_run_whichever_weights_are_kept(unchecked):
    class Misleading(gptlab.Task):
        """A batch and the validation set differ in size, and so in their answer."""

        def batch(self, count, generator):
            ids = torch.randint(9, (count, 8), generator=generator)
            return ids, torch.full_like(ids, 20 + count), ids >= 0

    plugins = [Variant("task", "misleading", Misleading)]
    settings = SMALL | {"task": "misleading", "context": 8, "lr": 0.01, "plugins": plugins}
    last, best = (gptlab.train(**settings, keep=keep).summary for keep in ("last", "best"))
    assert best["task_scores"]["loss"] < last["task_scores"]["loss"]
    assert best["task_scores"]["mean_loss"] == last["task_scores"]["mean_loss"]


def test_learned_positions_cannot_be_scored_at_twice_the_length(cli, unchecked):
    shown = cli(**SMALL, task="copy", out="learned").ok().out
    assert ["accuracy_2x", "cannot"] in [line.split() for line in shown.splitlines()]
    cli("eval", "learned", context=65).refused("only 33 positions")
    scores = cli(**SMALL, task="copy", pos="rope", out="rope", json=True).ok().json["task_scores"]
    again = cli("eval", "rope", json=True).ok().json["task_scores"]
    assert again | {"mean_loss": scores["mean_loss"]} == scores
    assert 0 <= scores["accuracy_2x"] < 0.5
    (row,) = cli("compare", "rope", "learned", json=True).ok().json["comparisons"]
    assert (row["metric"], row["verdict"], row["control"]) == ("accuracy_2x", "cannot", "copy")
    assert not cli("sample", "rope", prompt="hi").refused("It trained on a task").out
    cli(init_from="rope", data="python-stdlib").refused("It trained on a task")
    cli("eval", "rope", on="test").refused("--on applies to text")


def test_a_resumed_run_has_the_same_bits(unchecked):
    settings = SMALL | {"task": "copy", "pos": "alibi"}
    gptlab.train(**settings, out="whole")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**settings, out="parts", plugins=[InterruptAt(3)])
    gptlab.resume("parts")
    assert outcome_of("parts") == outcome_of("whole")


@pytest.mark.long
def test_two_ranks_weigh_each_answer_alike():
    settings = SMALL | {"task": "copy", "pos": "rope", "optimizer": "adamw", "batch_size": 3}
    gptlab.train(**settings, out="one")
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    finish(start(command=[RUN_EXP[0], *launch, *RUN_EXP[1:]], out="two", **settings)).ok()
    for one, two in zip(rows("one"), rows("two"), strict=True):
        keys = [key for key in one if key.startswith(("train/", "val/loss"))]
        assert [two[key] for key in keys] == pytest.approx([one[key] for key in keys], rel=1e-4)


def test_its_settings_lie_beneath_all_others_and_those_for_text_are_dropped(cli, unchecked):
    run = gptlab.train(task="copy", protocol="quick", steps=1, width=32, precision="fp32")
    chosen = [run.settings[key] for key in ("context", "vocab_size", "data", "batch_size", "width")]
    assert chosen == [33, 28, None, 64, 32]
    longer = gptlab.train(init_from=run.folder, steps=1)
    assert longer.summary["initial_val_loss"] == pytest.approx(run.summary["val_loss"], abs=1e-6)
    assert cli("inspect", task="mqar", json=True).ok().json["vocab_size"] == 64


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--task mqar --data a.txt", "drop --data"),
        ("--task mqar --epochs 2", "drop --epochs"),
        ("--task mqar --mqar-pairs 9", "--context of at least 36"),
        ("--task copy --context 8", "--context of at least 9"),
        ("--task mqar+copy", "cannot be combined"),
        ("--task recall", "mqar"),
        ("study task=mqar task=copy", "a study for each --task"),
        ("study baseline rope --task mqar --folds 2", "--folds splits a text"),
        ("study baseline rope --task mqar --tune mqar-pairs=2,4", "not for --mqar-pairs"),
    ],
)
def test_mistakes_are_named(words, message, cli):
    cli(*words.split()).refused(message)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", generator=generator", "", "pass `generator`"),
        ("generator=generator", "generator=torch.Generator()", "same sequences at every step"),
        ("% self.spec.vocab_size,", ",", "spec.vocab_size is 12"),
        (".expand(count, -1)", "", "each of shape"),
        ("% 2 == 0", "< 0", "hides every target"),
        ('= "first_right"', '= "f1"', "first_right"),
        ("[:, :1])[:, 0]", "[:, :1]).mean()", "one first_right for each sequence"),
    ],
)
def test_a_careless_task_is_refused_and_fails_its_check(old, new, message, cli):
    assert old in ECHO
    Path("echo.py").write_text(ECHO.replace(old, new), encoding="utf-8")
    cli(task="echo", plugin="echo.py").refused(message)
    checked = cli("check", plugin="echo.py")
    assert (checked.code, message in checked.out) == (1, True)


@pytest.fixture
def study(cli, trained):
    Path("echo.py").write_text(ECHO, encoding="utf-8")
    given = {"task": "echo", "plugin": "echo.py", "seeds": 3, "out": "study", "json": True}
    return lambda *arms, **options: cli("study", *arms, **given | options).ok().json


@pytest.mark.long
@pytest.mark.draws
def test_a_study_is_judged_by_the_tasks_own_metric(study, cli):
    results = study("lr=1e-6", "lr=0.02")
    (comparison,), arms = results["comparisons"], results["tables"][0]["arms"]
    control, arm = ([rows(run)[-1]["val/first_right"] for run in each["runs"]] for each in arms)
    expected = scipy.stats.ttest_rel(arm, control).confidence_interval()
    assert (comparison["metric"], comparison["margin"]) == ("first_right", 0.01)
    assert comparison["ci"] == pytest.approx(tuple(expected))
    assert (comparison["verdict"], comparison["delta"] > 0) == ("better", True)
    assert comparison["sentence"].endswith("in first_right.")
    assert "The task is echo" in Path("study/report.html").read_text(encoding="utf-8")

    # The stored study, and its runs, are judged by that metric without the code that defined it.
    for paths in (["study"], Path("study/runs").iterdir()):
        answer = cli("compare", *paths, control=arms[1]["runs"][0], json=True).ok().json
        (reverse,) = answer["comparisons"]
        assert reverse["verdict"] == "worse"
        assert reverse["delta"] == pytest.approx(-comparison["delta"])
    assert r"First\_right ± sd" in cli("report", "study").ok().out
    (row,) = load_study("study")["comparisons"]
    assert row["first_right"] == pytest.approx(sum(arm) / 3)
    (again,) = cli("eval", "study", plugin="echo.py", json=True).ok().json["comparisons"]
    assert (again["metric"], again["margin"]) == ("first_right", 0.01)
    assert again["ci"] == pytest.approx(comparison["ci"], abs=1e-6)


@pytest.mark.long
@pytest.mark.parametrize(
    ("task", "metric", "cannot"), [("mqar", "loss", False), ("copy", "accuracy_2x", True)]
)
def test_a_study_is_scored_again_on_what_its_weights_alone_show(task, metric, cannot, cli, trained):
    cli("study", "rope", "pos=learned", **SMALL, task=task, seeds=2, out="study").ok()
    (row,) = cli("eval", "study", json=True).ok().json["comparisons"]
    assert (row["metric"], row["verdict"] == "cannot", row["ci"] is None) == (
        metric,
        cannot,
        cannot,
    )


@pytest.mark.long
def test_tuning_seeks_the_highest_score(study):
    results = study("baseline", "rope", tune_lr=True, lr=0.002, seeds=2)
    assert len(results["tuning"]) == 2
    for tuning in results["tuning"]:
        # The score rises with the learning rate from here, so the search must extend upwards only.
        assert tuning["points"][0][0] == 0.001
        assert tuning["lr"] > 0.002


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    ["--protocol proxy", "--ladder 32,48", "--multiplier", "--vary context=9,17", "--seeds auto"],
)
def test_a_studys_flags_work_on_a_task(flags, cli, trained):
    settings = SMALL | {"heads": 2, "max_seeds": 4} if "auto" in flags else SMALL | {"seeds": 2}
    arms = "rope", "pos=alibi", "pos=learned"
    answer = cli("study", *arms, *flags.split(), **settings, task="copy", json=True).ok().json
    for row in answer["comparisons"]:
        is_learned = row["arm"] == "pos=learned"
        assert (row["verdict"] == "cannot", row["ci"] is None) == (is_learned, is_learned)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "control", "arm", "verdict"),
    [("mqar", "modern", "attn=linear", "worse"), ("copy", "rope", "pos=alibi", "better")],
)
def test_the_published_ranking_is_reproduced(task, control, arm, verdict, cli):
    ranked, placebo = cli("study", control, arm, "placebo", task=task, json=True).json[
        "comparisons"
    ]
    assert ranked["verdict"] == verdict
    assert placebo["verdict"] not in ("better", "worse")
