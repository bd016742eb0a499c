"""Machines that are not here: fake CUDA tensors, and a CPU with a known device's faults put in."""

import contextlib
import dataclasses
import functools
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import gptlab
from gptlab.api import notices, train
from gptlab.checks import device as device_check
from gptlab.config import DeviceConfig
from gptlab.config.resolve import resolve
from gptlab.config.schema import MODEL_SLOTS
from gptlab.model import fast
from gptlab.model.build import build_model
from gptlab.storage import RunSource
from gptlab.tools import bench
from gptlab.tools.rated_speed import rated_flops
from gptlab.training import Machine, machine, memory, signals
from gptlab_variants import moe
from helpers import InterruptAt
from helpers.models import SHAPE, VOCABULARY, scrambled

T4, A100, H100, RTX_5090 = 7, 8, 9, 12


@pytest.fixture
def card(monkeypatch):
    """Makes torch report one card of that generation."""

    def insert(major):
        properties = SimpleNamespace(major=major, minor=0, total_memory=16e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_, **__: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    return insert


def like(tensor, device):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self._seen, self.cudnn_was_allowed = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self._seen.append((func, args))
        if func is F.scaled_dot_product_attention:
            self.cudnn_was_allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        if func is torch.Tensor.item:  # a fake tensor has no value to wait for
            return 0
        if func.__name__ in ("__getitem__", "contiguous") and args[0].is_cuda:
            # These ask the build for its CUDA, and only their result's shape matters.
            return like(func(*tree_map_only(torch.Tensor, lambda x: like(x, "cpu"), args)), "cuda")
        return func(*args, **(kwargs or {}))

    def of(self, wanted):
        return [args for func, args in self._seen if func is wanted]


@pytest.fixture
def on_cuda(card, registry, monkeypatch):
    """The calls of a forward pass on fake CUDA tensors, under CUDA's autocast."""

    def forward(major, **settings):
        model = build_model(resolve([SHAPE | settings], registry), VOCABULARY)
        card(major)
        autocast = Machine.choose(DeviceConfig("cuda")).autocast()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # or it would be started
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            tensors = [*model.named_parameters(), *model.named_buffers()]
            moved = {name: like(tensor, "cuda") for name, tensor in tensors}
            moved |= {n: torch.nn.Parameter(moved[n], False) for n, _ in model.named_parameters()}
            ids = torch.zeros(4, 16, dtype=torch.long, device="cuda")
            with autocast, Calls() as calls:
                loss = torch.func.functional_call(model, moved, (ids, ids)).value
        assert (loss.device.type, loss.dtype) == ("cuda", torch.float32)
        return calls

    return forward


@pytest.mark.parametrize("major", [T4, H100])
def test_every_variant_keeps_its_tensors_on_the_card(major, on_cuda, registry):
    for names in itertools.zip_longest(*map(registry.names, MODEL_SLOTS)):
        chosen = {slot: name for slot, name in zip(MODEL_SLOTS, names, strict=True) if name}
        assert on_cuda(major, **chosen).of(F.linear)


def test_squared_relu_stays_in_half_precision(on_cuda):
    inputs = [x for x, weight, *_ in on_cuda(H100, ffn="relu2").of(F.linear) if x.shape[-1] == 192]
    assert {x.dtype for x in inputs} == {torch.bfloat16}


@pytest.mark.parametrize("settings", [{}, {"lm_head": "softcap"}], ids=str)
def test_the_heads_product_has_a_width_that_8_divides(settings, on_cuda):
    assert on_cuda(T4, **settings).of(F.linear)[-1][1].shape == (64, 48)


@pytest.mark.parametrize(
    ("major", "is_built", "kv_heads"), [(A100, True, 3), (A100, False, 6), (T4, True, 6)]
)
def test_shared_heads_are_expanded_unless_flash_attention_is_there(
    major, is_built, kv_heads, on_cuda, monkeypatch
):
    monkeypatch.setattr(fast, "_BUILT_WITH_FLASH", is_built)
    calls = on_cuda(major, attn="gqa").of(F.scaled_dot_product_attention)
    assert {k.shape[1] for _, k, *_ in calls} == {kv_heads}


@pytest.mark.parametrize(
    ("major", "waits"), [(T4, True), (A100, True), (H100, False), (RTX_5090, True)]
)
def test_experts_are_grouped_where_that_is_native_whatever_their_width(major, waits, on_cuda):
    calls = on_cuda(major, ffn="moe", moe_ffn="swiglu", moe_top_k=3)  # 43 wide
    assert bool(calls.of(torch.Tensor.item)) == waits


@pytest.mark.parametrize("settings", [{"pos": "alibi"}, {"attn": "window", "window_size": 4}, {}])
def test_attention_with_a_mask_keeps_off_cudnn(settings, on_cuda):
    calls = on_cuda(H100, **settings)
    assert calls.cudnn_was_allowed == {not settings}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_idle_expert_gets_no_gradient_from_a_kernel_that_leaves_garbage(registry, monkeypatch):
    def like_a_b200(rows, weight, offs):
        is_idle = offs.diff(prepend=offs.new_zeros(1)) == 0
        weight = weight.view_as(weight)
        weight.register_hook(lambda grad: grad.masked_fill(is_idle[:, None, None], torch.nan))
        return grouped_mm(rows, weight, offs=offs)

    def gradients():
        model, ids = scrambled(registry, ffn="moe"), torch.tensor([[1, 2]])  # 4 rows, 8 experts
        return torch.autograd.grad(model(ids, ids).value, model.blocks[0].ffn.up.weight)[0]

    grouped_mm, right = F.grouped_mm, gradients()
    monkeypatch.setattr(F, "grouped_mm", like_a_b200)
    assert 2 <= right.view(8, -1).any(1).sum() <= 4
    assert torch.equal(gradients(), right)


def test_padded_experts_compute_what_the_loop_does():
    rows, stored = (torch.randn(shape, requires_grad=True) for shape in [(9, 7), (3, 5, 7)])
    ends, upstream = torch.tensor([4, 4, 9], dtype=torch.int32), torch.randn(9, 5)
    plain = torch.cat([rows[:4] @ stored[0].T, rows[4:] @ stored[2].T])
    padded = moe._grouped_matmul(rows, stored.mT, ends)
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, (rows, stored), upstream)) for y in (padded, plain))
    )


def test_padded_logits_are_the_plain_ones():
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(2, 9, 8), (13, 8)])
    both = fast.padded_logits(x, weight), x @ weight.T
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.logsumexp(-1).sum(), (x, weight))) for y in both)
    )


def test_sampling_keeps_off_cudnns_attention_and_gives_it_back(tiny):
    model, allowed = gptlab.train(**tiny).load(), []
    is_allowed = torch.backends.cuda.cudnn_sdp_enabled
    model.module.blocks[0].register_forward_pre_hook(lambda *_: allowed.append(is_allowed()))
    assert all(is_allowed() for _ in model.stream("the", max_tokens=20, stop=False))
    assert allowed == [False] * 20


def test_torchs_tf32_switch_is_the_users_alone(tiny, card, monkeypatch, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert gptlab.train(**tiny).sample("the", max_tokens=1)
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    for name in ("set_device", "reset_peak_memory_stats", "get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    card(A100)
    with Machine.choose(DeviceConfig("cuda", "fp32")).active():
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize(
    ("asked", "major", "flags", "resumed"),
    [
        ("auto", T4, {}, "fp16"),
        (None, T4, {}, "fp16"),  # as the first release stored it
        ("auto", A100, {}, "bf16"),
        ("bf16", T4, {}, "bf16"),
        ("auto", T4, {"precision": "bf16"}, "bf16"),
    ],
)
def test_a_resume_on_an_older_card_chooses_again_what_gptlab_had_chosen(
    asked, major, flags, resumed, tiny, card, registry, capsys
):
    path = gptlab.train(**tiny).folder / "config.json"
    record = json.loads(path.read_text("utf-8")) | {"precision_asked": asked}
    record["options"] |= {"device": "cuda", "precision": "bf16"}
    path.write_text(json.dumps(record))
    card(major)
    config, _ = train._resumed_config(RunSource(str(path.parent), registry), flags)
    assert Machine.choose(config.machine).precision == resumed
    assert ("goes on in fp16" in capsys.readouterr().err) == (resumed == "fp16")


def test_so_does_a_resume_on_a_cpu_without_bf16(tiny, cli, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    for name in ("fastest", "bf16"):
        with pytest.raises(KeyboardInterrupt):
            gptlab.train(**tiny, precision=name, out=name, plugins=[InterruptAt(2)])
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert "goes on in fp32" in cli("resume", "fastest").ok().err
    assert "only emulates bf16, slowly" in cli("resume", "bf16").ok().err
    found = [gptlab.Run(name).settings["precision"] for name in ("fastest", "bf16")]
    assert found == ["fp32", "bf16"]


def test_the_steps_that_fp16_skips_are_counted_across_a_resume(tiny, monkeypatch):
    weights = []

    class Watches:
        @gptlab.hookimpl
        def gptlab_listeners(self):
            return [self]

        def __call__(self, event):
            if isinstance(event, gptlab.events.Started):
                self.weight = event.model.norm.weight
            if isinstance(event, gptlab.events.Stepped):
                weights.append(self.weight.detach().clone())

    too_large = functools.partial(torch.amp.GradScaler, init_scale=2.0**22)
    monkeypatch.setattr(torch.amp, "GradScaler", too_large)
    settings = tiny | {"precision": "fp16", "steps": 12, "out": "run"}
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**settings, plugins=[Watches(), InterruptAt(2)])
    last = gptlab.resume("run", plugins=[Watches()]).metrics[-1]
    unchanged = sum(torch.equal(*pair) for pair in itertools.pairwise([torch.ones(32), *weights]))
    assert 2 < last["perf/skipped_steps"] == unchanged < 12


@pytest.mark.parametrize(("out", "warns"), [("drive/MyDrive/run", True), ("drive/run", False)])
def test_a_run_on_drive_is_told_what_each_checkpoint_leaves(out, warns, tiny, cli, monkeypatch):
    monkeypatch.setattr(notices, "_SMALL_CHECKPOINT", 1000)
    told = cli(**tiny, out=out).ok().err
    assert ("about 410 kB for each --checkpoint-every 10m" in told) == warns


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989.4),
        ("NVIDIA H100 PCIe", "bf16", 756),
        ("NVIDIA A100-SXM4-40GB", "fp32", 19.5),
        ("NVIDIA A100 80GB PCIe", "tf32", 156),
        ("NVIDIA L4", "fp16", 121),
        ("NVIDIA L40S", "bf16", 362),
        ("Tesla T4", "fp16", 65),
        ("Tesla T4", "tf32", 8.1),
        ("Tesla T4", "bf16", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bf16", None),
        ("NVIDIA RTX A4000", "bf16", None),
    ],
)
def test_a_card_is_rated_by_its_whole_name(name, precision, teraflops, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    found = rated_flops(name, precision.replace("tf32", "fp32"))
    assert found == (teraflops and teraflops * 1e12)


@pytest.mark.long
def test_bench_gives_the_mfu_against_the_rated_peak_too(tiny, cli, monkeypatch):
    def run(card, **flags):
        monkeypatch.setattr(bench, "card_name", lambda machine: card)
        return cli("bench", **tiny, **flags).ok()

    flops = cli("inspect", **tiny, json=True).json["flops_per_token"] * 4 * 16
    monkeypatch.setattr(bench, "median_seconds", lambda *_, **__: flops / 4.05e12)
    monkeypatch.setattr(bench, "peak_flops", lambda machine: 5e12)
    found = run("Tesla T4", json=True).json
    figures = [found[key] for key in ("mfu", "peak_flops", "rated_mfu", "rated_peak_flops")]
    assert figures == pytest.approx([0.81, 5e12, 0.5, 8.1e12])
    assert "50% of the Tesla T4's 8.1TFLOP/s" in run("Tesla T4").out
    assert "unknown: no rated peak for Z9" in run("Z9").out
    assert run(None, json=True).json["rated_mfu"] is None


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10**9)
    monkeypatch.setattr(machine, "_can_allocate", lambda device: True)


@pytest.mark.skipif(torch.backends.mps.is_built(), reason="this torch may well use it")
def test_a_mac_whose_gpu_cannot_be_used_takes_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert Machine.choose(DeviceConfig()).device.type == "cpu"


def test_a_mac_has_the_memory_that_metal_recommends_and_no_ranks_on_its_gpu(mac, monkeypatch):
    assert Machine.choose(DeviceConfig()).memory_limit() == 10**9
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Machine.choose(DeviceConfig()).device.type == "cpu"
    with pytest.raises(gptlab.GptlabError, match="cannot share --device mps"):
        Machine.choose(DeviceConfig("mps"))


@contextlib.contextmanager
def torchs_plainest_kernels():
    with sdpa_kernel(SDPBackend.MATH), pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast, "is_cpu_fp32", lambda x: False)
        patch.setattr(fast, "is_cpu_bf16", lambda x: False)
        yield


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_macs_estimate_counts_the_attention_weights_that_it_keeps(dropout, registry):
    settings = {"layers": 1, "context": 1024, "dropout": dropout}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torchs_plainest_kernels(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        model = scrambled(registry, **settings).train()
        model.features(torch.zeros(1, 1024, dtype=torch.long))
    estimate = memory._saved_per_token(resolve([SHAPE | settings], registry), "mps", "fp32")
    assert 1024 * estimate.sum() == pytest.approx(sum(kept.values()), rel=0.05)


@pytest.mark.parametrize(("step_seconds", "most_polls"), [(3, 1000), (0.01, 20)])
def test_ranks_hear_of_a_signal_within_seconds_but_seldom_ask(
    step_seconds, most_polls, monkeypatch
):
    clock, asked = [0], [0]
    monkeypatch.setattr(signals.time, "monotonic", lambda: clock[0])

    def over_two_ranks(values):
        asked.append(clock[0])
        return [2 * value for value in values]

    poll = signals.RankVote(SimpleNamespace(ranks=2, sum=over_two_ranks))
    for _ in range(1000):
        clock[0] += step_seconds
        assert poll(True, False) == [asked[-1] == clock[0], False]
    assert torch.tensor([*asked, clock[0]]).diff().max() <= max(2.01, step_seconds)
    assert len(asked) - 1 <= most_polls


class LeaksInFours(TorchFunctionMode):
    """A Mac before torch 2.13: without gradients, four queries share their last one's mask."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_inference = func is F.scaled_dot_product_attention and not args[0].requires_grad
        if is_inference and args[0].dtype != torch.float32:
            at = torch.arange(args[0].shape[-2])
            return func(*args[:3], at <= (at | 3)[:, None])
        return func(*args, **(kwargs or {}))


class WrongProducts(TorchDispatchMode):
    """A Mac before torch 2.14: a product whose left side is transposed is a tenth off."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return (
            1.1 * result if func is torch.ops.aten.mm.default and args[0].stride(0) == 1 else result
        )


class StepsOnOverflow(TorchDispatchMode):
    """A Mac before torch 2.13."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "found_inf"})


class NoKernels(TorchFunctionMode):
    """A P100 under today's wheels."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.embedding:
            raise RuntimeError("CUDA error: no kernel image is available\nCUDA kernel errors")
        return func(*args, **(kwargs or {}))


class NanUnderAMask(TorchFunctionMode):
    """As cuDNN's attention can be on an H100: with a mask, the queries' gradient is NaN."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention and args[3] is not None and args[0].requires_grad:
            args[0].register_hook(lambda grad: grad * torch.nan)
        return func(*args, **(kwargs or {}))


class MixesUpSharedHeads(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention and kwargs["enable_gqa"]:
            args = (*args[:2], args[2].flip(1), *args[3:])
        return func(*args, **(kwargs or {}))


@pytest.fixture
def accelerator(monkeypatch):
    """Every --device becomes one that has other kernels than the CPU's, and a `fault`."""
    choose = Machine.choose

    def plug_in(fault=contextlib.nullcontext):
        class Accelerator(Machine):
            is_accelerator = True

            @contextlib.contextmanager
            def active(self):
                with super().active(), torchs_plainest_kernels(), fault():
                    yield

        def chosen(config):
            return Accelerator(**vars(choose(dataclasses.replace(config, device="cpu"))))

        monkeypatch.setattr(Machine, "choose", chosen)
        monkeypatch.setattr(device_check, "_verified", set())

    return plug_in


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_device_that_only_rounds_otherwise_trains(precision, accelerator, tiny, cli):
    accelerator()
    cli(**tiny, precision=precision).ok()
    assert device_check._verified


@pytest.mark.parametrize(
    ("fault", "precision", "told"),
    [
        (LeaksInFours, "bf16", "A token sees later ones"),
        (WrongProducts, "fp32", "Its gradients differ from the CPU's by"),
        (WrongProducts, "bf16", "Its gradients differ from the CPU's by"),
        (StepsOnOverflow, "fp16", "overflow is not skipped"),
        (NoKernels, "fp32", "no kernel image is available\nInstall"),
    ],
)
def test_a_device_that_disagrees_is_refused_before_any_run(
    fault, precision, told, accelerator, tiny, cli
):
    accelerator(fault)
    for command in ([], ["bench"], ["study", "baseline", "rope"]):
        cli(*command, **tiny, precision=precision).refused(told, "latest torch", "--device cpu")
    assert not Path("runs").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "settings", "told"),
    [
        (NanUnderAMask, {"pos": "alibi"}, "gradients differ from the CPU's in not being finite"),
        (MixesUpSharedHeads, {"attn": "gqa"}, "logits differ from the CPU's by"),
    ],
)
def test_so_is_one_that_is_wrong_only_with_the_runs_variants(
    fault, settings, told, accelerator, tiny, cli
):
    accelerator(fault)
    arm = "{}={}".format(*next(iter(settings.items())))
    cli(**tiny, **settings).refused(told, "this run's variants")
    cli("study", "baseline", arm, **tiny).refused(told)
    assert not Path("runs").exists()


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_rounding_and_a_variants_own_leak_are_not_blamed_on_the_device(
    precision, accelerator, tiny, cli
):
    class Peeks(gptlab.Modifier):
        def on_output(self, y, x, context):
            return y + x.mean(1, keepdim=True)

    accelerator()
    cli(**tiny, precision=precision, ffn="moe", attn="gqa", pos="alibi", optimizer="muon").ok()
    assert len(device_check._verified) == 2
    peeks = gptlab.Variant("ffn", "peeks", Peeks)
    run = gptlab.train(**tiny, precision=precision, ffn="peeks", plugins=[peeks])
    assert run.record.leaks == ["peeks"]


def test_a_full_device_is_not_called_a_wrong_one(accelerator, tiny, cli):
    def full():
        raise torch.OutOfMemoryError("CUDA out of memory.")

    accelerator(full)
    assert "latest torch" not in cli(**tiny).refused("has no room").err


def test_nor_does_it_resume_or_score_at_the_precision_that_is_wrong(accelerator, tiny, cli):
    with pytest.raises(KeyboardInterrupt):
        gptlab.train(**tiny, out="run", plugins=[InterruptAt(2)])
    accelerator(LeaksInFours)
    for command in ("resume", "eval"):
        cli(command, "run", precision="bf16").refused("falsely low", "--precision fp32")
        cli(command, "run", precision="fp32").ok()


def test_check_blames_a_device_for_gpt2_and_a_variant_for_itself(accelerator, cli):
    class OnlyOnACpu(gptlab.FeedForward):
        def activate(self, hidden):
            return hidden.relu() if torch.backends.cuda.flash_sdp_enabled() else hidden

    class Noisy(gptlab.FeedForward):
        def activate(self, hidden):
            return F.dropout(hidden.relu(), 0.5, self.training)

    def statuses(*variants):
        found = gptlab.check(*variants, device="mps", precision="bf16")
        return {each.variant: each.status for each in found if each.check == "device"}

    assert "nothing to compare" in cli("check", "relu2", device="cpu").ok().err
    accelerator()
    variants = gptlab.Variant("ffn", "odd", OnlyOnACpu), gptlab.Variant("ffn", "noisy", Noisy)
    assert statuses(*variants) == {"cpu": "passed", "odd": "failed", "noisy": "passed"}
    accelerator(LeaksInFours)
    outcome = cli("check", "relu2", device="mps", precision="bf16")
    assert outcome.code == 1
    assert "relu2: 17 of 17" in outcome.out
    assert "failed device: cpu cannot be trusted" in outcome.out
