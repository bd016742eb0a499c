"""--probe, listeners' own metrics, and what a diverged run says."""

import math

import pytest
import torch

import gptlab
from gptlab import Variant, events
from gptlab.model.context import Context
from gptlab.training import Machine
from helpers import EXAMPLES, IDEAS, TANGLED, outcome_of

ALL = "gradients,activations,attention"


def listening(listen):
    listen.before_clipping = listen

    class Plugin:
        gptlab_listeners = staticmethod(gptlab.hookimpl(lambda: [listen]))

    return Plugin


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def test_probes_are_what_a_plain_computation_gives(tiny):
    seen, expected = {}, {}

    def listen(event):
        if isinstance(event, events.Started):
            seen["model"] = event.model
        model = seen["model"]
        if isinstance(event, events.Backpropagated):
            seen["before"] = flat(model.blocks[1].parameters())
            expected["grad_norm"] = flat(p.grad for p in model.blocks[1].parameters()).norm()
            context = Context(torch.arange(16), model.position)
            x = model.blocks[0](model.embedding(event.ids, context), context).value
            expected["activation_rms"] = model.blocks[1](x, context).value.square().mean().sqrt()
            q, k, _ = model.blocks[1].attn.project(model.blocks[1].attn_norm(x))
            scores = (q @ k.mT / math.sqrt(8)).masked_fill(torch.ones(16, 16).triu(1) > 0, -1e9)
            weights = torch.distributions.Categorical(logits=scores)
            expected["attention_entropy"] = weights.entropy().mean()
        if isinstance(event, events.Stepped):
            moved = flat(model.blocks[1].parameters()) - seen["before"]
            expected["update_ratio"] = moved.norm() / seen["before"].norm()

    run = gptlab.train(**tiny, probe=ALL, lr=0.05, grad_clip=0.01, plugins=[listening(listen)])
    row = run.metrics[-1]
    assert len(expected) == 4
    for name, value in expected.items():
        assert row[f"probe/{name}/layer_1"] == pytest.approx(value.item(), rel=1e-4)
    parts = [value for name, value in row.items() if name.startswith("probe/grad_norm/")]
    assert math.hypot(*parts) == pytest.approx(row["train/grad_norm"], rel=1e-4)
    assert row["train/grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("settings", "with_softmax"),
    [
        (TANGLED | {"dropout": 0.1, "optimizer": "muon"}, [0, 1, 2, 3]),
        ({"attn": "latent+score-cap", "stack": "looped", "ffn": "moe"}, [0, 1]),
        ({"attn": "linear@0", "block": "parallel", "precision": "bf16"}, [1]),
    ],
    ids=range(3),
)
@pytest.mark.long
def test_probes_work_with_any_variant_and_change_nothing(settings, with_softmax, tiny):
    given = tiny | settings | {"plugins": [*IDEAS, EXAMPLES / "latent.py"]}
    probed, plain = gptlab.train(**given, probe=ALL), gptlab.train(**given)
    (rows, weights), expected = outcome_of(probed.folder), outcome_of(plain.folder)
    assert ([{k: v for k, v in r.items() if "probe" not in k} for r in rows], weights) == expected
    for layer in range(given["layers"]):
        for name in ("grad_norm", "update_ratio", "activation_rms"):
            assert rows[-1][f"probe/{name}/layer_{layer}"] > 0
        entropy = rows[-1].get(f"probe/attention_entropy/layer_{layer}")
        assert 0 < entropy < math.log(16) if layer in with_softmax else entropy is None


def test_a_windows_entropy_starts_at_that_of_a_uniform_choice_within_it(tiny):
    run = gptlab.train(**tiny | {"context": 80, "steps": 1}, attn="window", probe="attention")
    uniform = sum(math.log(min(t, 20)) for t in range(1, 81)) / 80
    assert run.metrics[0]["probe/attention_entropy/layer_0"] == pytest.approx(uniform, abs=1e-3)
    assert {name.split("/")[1] for name in run.metrics[0] if "probe" in name} == {
        "attention_entropy"
    }


def test_a_listener_adds_numbers_and_changes_none_of_ours(tiny, capsys):
    def listen(event):
        if isinstance(event, events.Backpropagated):
            event.metrics.update({"mine/early": torch.tensor(event.step), "train/loss": 0})
        if isinstance(event, events.Logged):
            event.metrics.update({"mine/late": event.metrics.pop("step"), "mine/text": "a"})

    rows = gptlab.train(**tiny, plugins=[listening(listen)]).metrics
    assert [(r["step"], r["mine/early"], r["mine/late"]) for r in rows] == [
        (n,) * 3 for n in (1, 3, 6)
    ]
    assert rows[0]["train/loss"] > 5 and "mine/text" not in rows[0]
    assert capsys.readouterr().err.count("'mine/text' is not one number") == 1


def test_an_old_listener_hears_no_new_event_and_may_stop_a_run_at_a_row(tiny):
    kinds = set()

    def listen(event):
        kinds.add(type(event).__name__)
        if isinstance(event, events.Logged) and event.metrics["step"] == 3:
            raise KeyboardInterrupt

    plugin = listening(listen)
    del listen.before_clipping
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, plugins=[plugin], out="run")
    assert kinds == {"Started", "Stepped", "Logged", "Ended"}
    assert [row["step"] for row in gptlab.Run("run").metrics] == [1, 3]


class Fragile(gptlab.FeedForward):
    """The second layer's goes wrong once it is told to."""

    def __init__(self, spec):
        super().__init__(spec)
        self.fault = None

    def activate(self, hidden):
        if self.fault == "forward":
            return hidden.log()
        return hidden + (0 * hidden).square().sqrt() if self.fault == "backward" else hidden


def breaking(fault, tiny, *others):
    seen = {}

    def listen(event):
        if isinstance(event, events.Started):
            seen["block"] = event.model.blocks[1]
        if event == events.Stepped(16):
            seen["block"].ffn.fault = fault
            if fault == "weight":
                seen["block"].attn.out.weight.detach()[0, 0] = math.nan

    plugins = [listening(listen), Variant("ffn", "fragile", Fragile), *others]
    return gptlab.train(**tiny | {"steps": 40, "eval_every": 40}, ffn="fragile", plugins=plugins)


@pytest.mark.parametrize(
    ("fault", "module", "precision"),
    [
        ("forward", "blocks.1.ffn", "fp32"),
        ("backward", "blocks.1.ffn", "fp32"),
        ("weight", "blocks.1.attn.out", "fp32"),
        ("forward", "blocks.1.ffn", "fp16"),
    ],
)
def test_a_diverged_run_names_the_step_and_the_module(fault, module, precision, tiny, capsys):
    run = breaking(fault, tiny | {"precision": precision})
    found = [run.summary[key] for key in ("status", "diverged_step", "diverged_module")]
    assert found == ["diverged", 17, module]
    assert f"diverged at step 17. First, {module} " in capsys.readouterr().err
    assert [row["step"] for row in run.metrics] == [1, *range(10, 17)]
    every = gptlab.train(
        **tiny | {"steps": 40, "eval_every": 40, "precision": precision},
        log_every=1,
        ffn="fragile",
        plugins=[Variant("ffn", "fragile", Fragile)],
    )
    for key in ("train/loss", "train/grad_norm", "train/lr", "tokens"):
        assert [row[key] for row in run.metrics[2:]] == [row[key] for row in every.metrics[10:16]]


def test_an_optimizer_that_skips_a_broken_step_goes_on(tiny):
    class Skips(torch.optim.SGD):
        def step(self):
            if all(p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
                super().step()

    skips = Variant("optimizer", "skips", lambda s: Skips([*s.matrices, *s.tables, *s.vectors]))
    assert (
        breaking("backward", tiny | {"optimizer": "skips"}, skips).summary["status"] == "finished"
    )


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_device_that_is_read_late_still_names_the_step(fault, tiny, capsys, monkeypatch):
    monkeypatch.setattr(Machine, "reads_without_stalling", False)
    run = breaking(fault, tiny)
    assert (run.summary["diverged_step"], run.summary["diverged_module"]) == (17, None)
    assert [row["step"] for row in run.metrics] == [1, *range(10, 17)]
    assert "--log-every 1" in capsys.readouterr().err
    assert breaking("forward", tiny | {"log_every": 1}).summary["diverged_module"] == "blocks.1.ffn"


def test_a_loss_that_explodes_but_stays_finite_is_explained_too(tiny, capsys):
    def listen(event):
        if isinstance(event, events.Started):
            listen.model = event.model
        if event == events.Stepped(3):
            listen.model.norm.weight.detach().mul_(1e4)

    summary = gptlab.train(**tiny, plugins=[listening(listen)]).summary
    assert (summary["diverged_step"], summary["diverged_module"]) == (4, "norm")
    assert "ended worse than untrained" in capsys.readouterr().err
