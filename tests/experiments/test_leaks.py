"""A variant that sees its target wins nothing, wherever it lives and however it is compared."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import gptlab
from gptlab_experiments import run_study
from helpers import IDEAS, ROOT, InterruptAt, outcome_of, process, prose

PEEK = """
import gptlab
class Peek(gptlab.FeedForward):
    def forward(self, x):
        return 2 * super().forward(x.roll({shift}, 1))
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "peek", Peek)]
"""
LEAKS, HONEST = PEEK.format(shift=-1), PEEK.format(shift=0)


def record(run):
    return json.loads(Path(run, "config.json").read_text(encoding="utf-8"))


def test_a_file_among_the_shipped_variants_is_checked(tiny, tmp_path):
    shutil.copytree(ROOT / "variants", "variants")
    Path("variants/gptlab_variants/peek.py").write_text(LEAKS, encoding="utf-8")
    env = {"PYTHONPATH": str(tmp_path / "variants")}
    outcome = process("study", "baseline", "ffn=peek,pos=rope", **tiny, seeds=2, env=env)
    outcome.refused("peek fails the leak check 'future'")
    assert not Path("runs").exists()


def test_a_run_records_its_leak_and_gets_no_verdict_on_either_side(tiny, cli):
    Path("peek.py").write_text(LEAKS, encoding="utf-8")
    for seed in (0, 1):
        cli(**tiny, seed=seed, out=f"runs/clean-{seed}").ok()
        told = cli(**tiny, seed=seed, plugin="peek.py", ffn="peek", pos="rope", out=f"runs/{seed}")
        assert "peek lets a token see" in told.ok().err
    assert (record("runs/clean-0")["leaks"], record("runs/0")["leaks"]) == ([], ["peek"])
    for control in ("baseline", "peek+rope"):
        (row,) = cli("compare", "runs", control=control, json=True).json["comparisons"]
        assert (row["verdict"], row["delta"], row["ci"]) == (None, None, None)
        assert "peek sees the tokens" in row["sentence"]


def test_runs_of_the_first_release_are_checked_if_their_plugin_is_given(tiny, cli):
    Path("peek.py").write_text(LEAKS, encoding="utf-8")
    for seed in (0, 1):
        for ffn in ("gelu", "peek"):
            folder = gptlab.train(**tiny, seed=seed, ffn=ffn, plugins=["peek.py"]).folder
            older = {k: v for k, v in record(folder).items() if k not in ("leaks", "inputs")}
            (folder / "config.json").write_text(json.dumps(older))
    (row,) = cli("compare", "runs", json=True).json["comparisons"]
    assert [c for c in row["caveats"] if "leaks" in c] == [
        "peek could not be checked for leaks (run-exp check)"
    ]
    (row,) = cli("compare", "runs", plugin="peek.py", json=True).json["comparisons"]
    assert (row["verdict"], "sees the tokens" in row["sentence"]) == (None, True)


def test_the_result_is_kept_until_the_source_changes(tiny, cli, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", "cache")
    Path("peek.py").write_text("from peek_helper import gptlab_variants", encoding="utf-8")

    def train(source):
        Path("peek_helper.py").write_text(source, encoding="utf-8")
        outcome = cli(**tiny, plugin="peek.py", ffn="peek", json=True).ok()
        return "Checking peek" in outcome.err, record(outcome.json["folder"])["leaks"]

    assert [train(source) for source in (HONEST, HONEST, LEAKS, LEAKS)] == [
        (True, []),
        (False, []),
        (True, ["peek"]),
        (False, ["peek"]),
    ]


def test_a_leak_that_comes_with_a_resume_is_recorded(tiny):
    Path("peek.py").write_text(HONEST, encoding="utf-8")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, ffn="peek", out="run", plugins=["peek.py", InterruptAt(2)])
    Path("peek.py").write_text(LEAKS, encoding="utf-8")
    gptlab.resume("run", plugins=["peek.py"])
    assert record("run")["leaks"] == ["peek"]


def test_a_variant_that_is_built_only_in_a_deep_layer_is_checked(tiny):
    Path("peek.py").write_text(LEAKS, encoding="utf-8")
    late = gptlab.Variant(
        "ffn", "late", lambda s: s.build("ffn", "peek" if s.layer > 3 else "gelu")
    )
    run = gptlab.train(**tiny | {"layers": 5}, ffn="late", plugins=["peek.py", late])
    assert record(run.folder)["leaks"] == ["late"]


NOISY = """
import random, torch, gptlab
OWN = torch.Generator().manual_seed(0)
class Noisy(gptlab.FeedForward):
    def activate(self, hidden):
        return hidden * ({noise} if self.training else 1)
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("ffn", "noisy", Noisy)]
"""


@pytest.mark.parametrize("noise", ["(random.random() < 0.5)", "torch.rand((), generator=OWN)"])
def test_noise_is_no_leak_and_checking_does_not_change_it(noise, tiny, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE", "cache")
    runs = []
    for name in ("checked.py", "cached.py"):
        Path(name).write_text(NOISY.format(noise=noise), encoding="utf-8")
        random.seed(0)
        runs.append(gptlab.train(**tiny, ffn="noisy", plugins=[name]).folder)
    assert len(list(Path("cache/checked").iterdir())) == 1
    assert record(runs[0])["leaks"] == []
    assert outcome_of(runs[0]) == outcome_of(runs[1])


class PeeksInLayerFive(gptlab.FeedForward):
    def __init__(self, spec):
        super().__init__(spec)
        self.shift = -1 if spec.layer == 4 else 0

    def forward(self, x):
        return super().forward(x.roll(self.shift, 1))


class PeeksLate(gptlab.FeedForward):
    def forward(self, x):
        return super().forward(torch.cat([x[:, :256], x[:, 256:].flip(1)], 1))


@pytest.mark.parametrize(
    ("build", "shape"),
    [(PeeksInLayerFive, {"layers": 5}), (PeeksLate, {"layers": 1, "context": 270})],
)
def test_a_leak_in_a_deep_layer_or_far_into_the_window_is_found(build, shape, tiny):
    given = tiny | shape | {"heads": 1, "steps": 1, "ffn": "peek"}
    run = gptlab.train(**given, plugins=[gptlab.Variant("ffn", "peek", build)])
    assert record(run.folder)["leaks"] == ["peek"]


class HashesInPlace(gptlab.Embedding):
    def forward(self, ids, context):
        ids %= 8
        return super().forward(ids, context)


class Hashes(gptlab.Embedding):
    def forward(self, ids, context):
        return super().forward(ids % 8, context)


def test_editing_the_ids_in_place_changes_no_target(tiny, unchecked):
    runs = [
        gptlab.train(**tiny, embed="hashed", plugins=[gptlab.Variant("embed", "hashed", build)])
        for build in (Hashes, HashesInPlace)
    ]
    assert outcome_of(runs[0].folder) == outcome_of(runs[1].folder)
    model, ids = runs[1].load().module, torch.arange(17)[None]
    with torch.no_grad():
        loss = model(ids[:, :-1], ids[:, 1:]).value
        assert loss == runs[0].load().module(ids[:, :-1], ids[:, 1:]).value
    assert ids[0].tolist() == list(range(17))


def memorises(after_steps):
    class Memorises(gptlab.Modifier):
        def __init__(self, spec):
            super().__init__(spec)
            self.register_buffer("next", torch.zeros(spec.vocab_size, dtype=torch.long))
            self.register_buffer("steps", torch.zeros(()))

        def on_output(self, y, x, context):
            guess = context.head.weight[self.next[context.ids]]
            self.next[context.ids[:, :-1]] = context.ids[:, 1:]
            self.steps += self.training
            return y + guess * (self.steps > after_steps)

    return [gptlab.Variant("stack", "memorises", Memorises)]


def test_a_study_refuses_a_variant_that_learns_the_validation_text(tiny):
    with pytest.raises(gptlab.GptlabError, match="memorises fails the leak check 'state'"):
        run_study("baseline", "stack=memorises", **tiny, plugins=memorises(after_steps=0))


@pytest.mark.parametrize("after_steps", [0, 4])
def test_a_run_that_learns_the_validation_text_leaks_even_if_only_once_trained(
    after_steps, tiny, capsys
):
    run = gptlab.train(**tiny, stack="memorises", plugins=memorises(after_steps))
    assert record(run.folder)["leaks"] == ["memorises"]
    capsys.readouterr()
    run.load().evaluate()
    assert "this loss means nothing" in capsys.readouterr().err


@pytest.mark.long
def test_weights_that_were_trained_on_the_validation_text_get_a_caveat(tiny, cli, trained):
    text = prose(1500)
    for name, content in {
        "all": text,
        "more": f"{prose(300, 1)}{text}",
        "new": prose(900, 2),
    }.items():
        Path(f"{name}.txt").write_text(content, encoding="utf-8")
    gptlab.train(**tiny | {"data": "all.txt"}, split="100/0/0", out="saw-all")
    gptlab.train(**tiny | {"data": "all.txt"}, out="held-out")
    gptlab.train(**tiny | {"data": "new.txt"}, init_from="saw-all", out="grandchild")

    def caveats(data, start):
        words = "study", "baseline", f"init_from={start}"
        results = cli(*words, **tiny | {"data": data}, seeds=1, json=True).ok().json
        (row,) = cli("compare", *Path(results["folder"], "runs").iterdir(), json=True).json[
            "comparisons"
        ]
        found = [c.partition(" uses ")[2] for c in results["comparisons"][0]["caveats"]]
        assert found == [c.partition(" uses ")[2] for c in row["caveats"]]
        return "".join(found)

    for data, start in [("all.txt", "saw-all"), ("more.txt", "saw-all"), ("all.txt", "grandchild")]:
        assert "trained on 100% of the validation text" in caveats(data, start)
    assert caveats("all.txt", "held-out") == caveats("new.txt", "saw-all") == ""
    Path("all.txt").unlink()
    Path("other.txt").write_text(prose(900, 3), encoding="utf-8")
    assert "may have seen the validation text" in caveats("other.txt", "saw-all")


TEACHER = """
import gptlab
class Holds(gptlab.Modifier):
    def __init__(self, spec):
        super().__init__(spec)
        self.teacher = gptlab.load("teacher").module.requires_grad_(False)
@gptlab.hookimpl
def gptlab_variants():
    return [gptlab.Variant("loss", "holds", Holds)]
"""


def test_a_teacher_that_was_trained_on_the_validation_text_gets_a_caveat(tiny, cli, unchecked):
    Path("holds.py").write_text(TEACHER, encoding="utf-8")
    gptlab.train(**tiny, split="100/0/0", out="teacher")
    gptlab.train(**tiny, out="runs/plain")
    gptlab.train(**tiny, loss="holds", plugins=["holds.py"], out="runs/student")
    (row,) = cli("compare", "runs", json=True).json["comparisons"]
    assert "holds uses weights that were trained on 100%" in " ".join(row["caveats"])


def test_a_leak_that_on_update_switches_on_is_found():
    class PeeksLater(gptlab.FeedForward):
        def __init__(self, spec):
            super().__init__(spec)
            self.register_buffer("ramp", torch.zeros(()))

        def on_update(self, update):
            self.ramp.fill_(update.step > update.steps / 2)

        def forward(self, x):
            return super().forward(x + self.ramp * x.roll(-1, 1))

    findings = gptlab.check(gptlab.Variant("ffn", "later", PeeksLater))
    assert (findings[0].check, findings[0].status) == ("future", "failed")


@pytest.mark.parametrize(
    "is_on", [lambda c: c.step < 1000, lambda c: (c.step / c.steps - 0.5).abs() < 0.3]
)
def test_a_leak_that_is_over_before_the_end_of_a_long_run_is_found(is_on):
    class PeeksEarly(gptlab.FeedForward):
        def forward(self, x, context):
            return super().forward(x + is_on(context) * x.roll(-1, 1))

    finding = gptlab.check(gptlab.Variant("ffn", "early", PeeksEarly))[0]
    assert finding.status == "failed"
    assert "before the end of a run" in finding.message


def test_a_leak_at_certain_tokens_is_found_in_the_trained_model(tiny):
    class KnowsItsWord(gptlab.FeedForward):
        def forward(self, x, context):
            is_last_word = (context.ids == ord("t")).flip(1).cumsum(1).flip(1) == 1
            return super().forward(x) + is_last_word[..., None] * x

    variant = gptlab.Variant("ffn", "word", KnowsItsWord)
    assert gptlab.check(variant)[0].status == "passed"  # its ids end at 60
    assert gptlab.train(**tiny, ffn="word", plugins=[variant]).record.leaks == ["word"]


@pytest.mark.long
def test_rounding_that_tips_a_tie_is_not_taken_for_a_leak(tiny):
    given = tiny | {"width": 64, "context": 64, "ffn": "moe", "linear": "bitnet", "lr": 0.02}
    assert gptlab.train(**given, plugins=IDEAS).record.leaks == []
