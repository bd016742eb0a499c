"""The hooks for ideas about training, under accumulation, checkpointing, compiling and resuming."""

from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import gptlab
from gptlab import FeedForward, GptlabError, Modifier, Output, Variant
from gptlab.model.cache import Cache
from gptlab.storage.checkpoint import read_weights
from helpers import HOOKED, IDEAS, InterruptAt, outcome_of, prose
from helpers.models import VOCABULARY, fresh, ids, scrambled

each_hook = pytest.mark.parametrize("settings", HOOKED.values(), ids=HOOKED)


def assert_same_training(run, expected, atol):
    found, wanted = (read_weights(each.folder / "model.safetensors") for each in (run, expected))
    # Adam takes whole steps for gradients that are only rounding, as a key's bias has.
    for name in (name for name in wanted if "qkv" not in name or "bias" not in name):
        torch.testing.assert_close(found[name], wanted[name], atol=atol, rtol=0, msg=name)
    assert run.summary["val_loss"] == pytest.approx(expected.summary["val_loss"], abs=atol)


@each_hook
def test_accumulating_and_recomputing_change_only_the_rounding(settings, tiny, unchecked):
    given = tiny | settings | {"plugins": IDEAS, "lr": 1e-3}
    other = {"batch_size": 1, "grad_accum": 4, "activation_checkpointing": True}
    assert_same_training(gptlab.train(**given | other), gptlab.train(**given), atol=1e-4)


@each_hook
def test_a_resumed_run_has_the_same_bits(settings, tiny, unchecked):
    given = tiny | settings | {"dropout": 0.1, "grad_accum": 2}
    # Only here, where the bits are equal: rounding can flip its mask.
    given["optimizer"] = settings.get("optimizer", "adamw") + "+cautious"
    gptlab.train(**given, plugins=IDEAS, out="whole")
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**given, plugins=[*IDEAS, InterruptAt(2)], out="resumed")
    with pytest.raises(KeyboardInterrupt):  # in a validation
        gptlab.resume("resumed", plugins=[*IDEAS, InterruptAt(3)])
    gptlab.resume("resumed", plugins=IDEAS)
    assert outcome_of("resumed") == outcome_of("whole")


@each_hook
@pytest.mark.long
def test_a_compiled_run_stops_compiling(settings, tiny, unchecked, monkeypatch):
    counter, compile, graphs = CompileCounter(), torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda model: compile(model, backend=counter))
    torch.compiler.reset()

    def listen(event):
        if isinstance(event, gptlab.events.Stepped):
            graphs.append(counter.frame_count)

    class Watcher:
        gptlab_listeners = staticmethod(gptlab.hookimpl(lambda: [listen]))

    given = tiny | settings | {"steps": 30, "eval_every": 10, "lr": 1e-4, "context": 8}
    compiled = gptlab.train(**given, compile=True, plugins=[*IDEAS, Watcher])
    assert compiled.settings["compile"]
    assert graphs[0] > 0
    # Shapes that vary are compiled once more, as dynamic ones.
    has_fixed_shapes = settings is HOOKED["curriculum"]
    assert graphs[0 if has_fixed_shapes else 15] == graphs[-1]
    if settings is HOOKED["ramped"]:
        assert graphs[-1] <= 3 * graphs[0]  # one for each length, with no new break in the graph
    assert_same_training(compiled, gptlab.train(**given, plugins=IDEAS), atol=1e-4)


class ShowsTheStep(Modifier):
    def on_output(self, y, x, context):
        done = context.step / context.steps
        return Output(y * done, metrics={"done": done})


def test_the_step_counts_updates_and_loaded_weights_keep_theirs(tiny, unchecked):
    given = tiny | {"plugins": [Variant("ffn", "shows", ShowsTheStep)], "ffn": "shows"}
    given |= {"steps": 40, "eval_every": 2, "lr": 0.1, "min_lr": 0.1, "grad_accum": 3}
    run = gptlab.train(**given, log_every=1)
    assert [row["done/layer_0"] for row in run.metrics] == pytest.approx(
        [step / 40 for step in range(1, 41)]
    )
    assert run.summary["best_step"] < 40
    for weights, key in (("last", "val_loss"), ("best", "best_val_loss")):
        assert run.load(weights).evaluate()["loss"] == pytest.approx(run.summary[key], abs=1e-6)


class Counts(Modifier):
    """One on each norm, so that two in a block return metrics of the same name."""

    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("scale", torch.rand(()))
        self.register_buffer("seen", torch.zeros(5))

    def on_input(self, x, context):
        size = torch.tensor(x.shape[0] * x.shape[1])
        return Output(x, metrics={"_tokens": size, "scale": self.scale.clone()})

    def on_update(self, update):
        found = update.sum("_tokens"), update.max("_tokens"), update.mean("scale") / self.scale
        self.seen += torch.tensor([*found, update.step, update.steps])


@pytest.mark.parametrize("stack", ["sequential", "looped"])
def test_on_update_runs_once_a_step_with_the_modules_own_metrics(stack, tiny, unchecked):
    given = tiny | {
        "norm": "counts",
        "plugins": [Variant("norm", "counts", Counts)],
        "stack": stack,
    }
    run = gptlab.train(**given, grad_accum=3, activation_checkpointing=True)
    weights = read_weights(run.folder / "model.safetensors")
    seen = {name: each.tolist() for name, each in weights.items() if name.endswith("seen")}
    assert len(seen) == (3 if stack == "looped" else 5)
    for name, values in seen.items():
        visits = 2 if stack == "looped" and "blocks" in name else 1
        assert values == pytest.approx([visits * 6 * 12 * 16, 6 * 4 * 16, 6, 21, 36])
    assert {key for key in run.metrics[0] if "scale" in key or "_tokens" in key} == {
        "scale",
        "scale/layer_0",
        "scale/layer_1",
    }


def test_asking_for_a_metric_that_was_not_returned_names_it(tiny):
    class Forgets(FeedForward):
        def on_update(self, update):
            update.sum("load")

    with pytest.raises(GptlabError, match="'load', which its module did not return"):
        gptlab.train(**tiny, ffn="forgets", plugins=[Variant("ffn", "forgets", Forgets)])


@pytest.mark.parametrize(
    "settings",
    [{"pos": "rope", "attn": "mha"}, {"pos": "alibi", "attn": "gqa+window", "window_size": 33},
     {"pos": "none", "attn": "latent"}],
    ids=str,
)  # fmt: skip
def test_a_masked_document_reads_as_it_would_alone(settings, ideas):
    tokens, cuts = ids(length=80).clamp(max=VOCABULARY - 2), [[6, 70], [], [0, 40, 41]]
    for row, places in enumerate(cuts):
        tokens[row, places] = VOCABULARY - 1
    plain = scrambled(ideas, **settings, context=80)
    masked = scrambled(ideas, **settings | {"attn": f"{settings['attn']}+document"}, context=80)
    alone = [
        torch.cat([plain.logits(part[None])[0] for part in row.tensor_split(places) if len(part)])
        for row, places in zip(tokens, cuts, strict=True)
    ]
    torch.testing.assert_close(masked.logits(tokens), torch.stack(alone), atol=2e-4, rtol=0)
    cache = Cache(80)
    chunks = [masked.logits(chunk, cache) for chunk in tokens.split([5, 1, 1, 60, 13], dim=1)]
    torch.testing.assert_close(torch.cat(chunks, 1), torch.stack(alone), atol=2e-4, rtol=0)


def test_a_document_mask_keeps_the_fused_kernel(registry):
    model = fresh(registry, attn="document")
    with torch.profiler.profile() as profile:
        model(ids(), ids()).value.backward()
    assert any("flash_attention" in event.name for event in profile.events())


def test_the_end_of_text_id_is_the_tokenizers_even_in_a_padded_vocabulary(tiny, cli, unchecked):
    run = gptlab.train(**tiny, attn="document", vocab_size=320)
    assert run.load().module.blocks[0].attn.with_document.end_of_text == 256
    assert run.load().evaluate()["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-6)
    for split in ("train", "val"):
        Path(f"{split}.bin").write_bytes(prose(99).encode("utf-16-le"))
    given = tiny | {"data": "*.bin", "tokenizer": None, "vocab_size": 2**16}
    cli(**given, attn="document").refused("which token ends a document", "--tokenizer")


@pytest.mark.parametrize("stack", ["sequential", "unet", "looped"])
def test_hyper_connections_start_as_gpt2_under_any_stack(stack, ideas):
    wide, plain = (fresh(ideas, block=each, stack=stack, layers=4) for each in ("hyper", "prenorm"))
    torch.testing.assert_close(wide.logits(ids()), plain.logits(ids()), atol=1e-5, rtol=0)


def test_a_recurrence_gets_its_input_after_the_modifiers(ideas):
    model, seen = scrambled(ideas, attn="delta-net+canon-a+gated"), []
    attention = model.blocks[1].attn
    for layer in (attention.qkv, attention.gates):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model.logits(ids())
    assert seen[0] is seen[1]


def test_a_teacher_may_have_a_shorter_context_than_its_student(tiny, unchecked):
    teacher = gptlab.train(**tiny | {"context": 6}).folder
    student = gptlab.train(**tiny, loss="distill", distill_teacher=teacher, plugins=IDEAS)
    assert student.metrics[0]["distill/kl"] > 0


@pytest.mark.parametrize("file", IDEAS, ids=lambda file: file.stem)
def test_an_example_is_short_and_uses_no_private_name(file):
    source = file.read_text(encoding="utf-8")
    assert len(source.splitlines()) < 40
    assert "._" not in source.replace(".__init__", "")
    assert f"(ideas/{file.name})" in (file.parents[1] / "plugins.md").read_text(encoding="utf-8")
