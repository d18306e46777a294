import copy
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support import models
from tests.support.models import Toy
from tests.support.rig import A, B, C, assert_same, reference, to, vgpu, weight_bytes

PLAN = hp.TokenPlan((hp.TokenBlocks("blocks", "attention", ("x",), tables={"table": 0}, projections=("q", "v")),))


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))
        self.options, self.kernel = options, functional.scaled_dot_product_attention

    def forward(self, x, table):
        q, k, v = (
            part.unflatten(-1, (4, 8)).transpose(1, 2) for part in (self.q(x) * table, self.k(x) * table, self.v(x))
        )
        return self.kernel(q, k, v, **self.options).transpose(1, 2).flatten(2)


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention = Attention(**options)

    def forward(self, x, table):
        return x + self.attention(x, table)


def inputs(tokens=11):
    return torch.randn(2, tokens, 32).to(A), torch.randn(tokens, 32).to(A)


def split(model, plan=PLAN, **options):
    return hp.install(model, hp.SequenceParallel({A: 1, B: 1}, plan=plan, **options))


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(
    "shares", [{A: 1, B: 1}, pytest.param({A: 3, B: 2, C: 1}, marks=pytest.mark.cards(3))], ids=["two", "three"]
)
@pytest.mark.parametrize("family", models.TOKEN_FAMILIES)
def test_each_family_matches(family, shares, overlap):
    model, given = models.TOKEN_FAMILIES[family]()
    given = to(A, given)
    expected = reference(model, **given)
    with (
        hp.install(model, hp.SequenceParallel(shares, overlap=overlap), strict=True) as installation,
        torch.inference_mode(),
    ):
        assert_same([model(**given), model(**given)], [expected] * 2, exact=False)
        tokens = [row["share"] for row in installation.report()["devices"].values()]
    assert min(tokens) > 0
    assert len(shares) == 2 or tokens[0] > tokens[2]


@pytest.mark.virtual
def test_streamed_weights_and_a_broken_link():
    model, given = models.flux()
    given, budget = to(A, given), weight_bytes(model) * 2 // 3
    expected = reference(model, **given)
    vgpu.configure(broken_links=((1, 0),))
    installation = hp.install(model, hp.SequenceParallel({A: 1, B: 1}, budgets={A: budget, B: budget}))
    with torch.no_grad():
        assert_same([model(**given), model(**given)], [expected] * 2, exact=False)
    assert installation.placement.mode == "token split + offload"


@pytest.mark.virtual
def test_overlap_is_per_instance_and_saves_time():
    vgpu.configure(*[vgpu.Card(flops=1e8, link=4e6)] * 2)
    pair, given, seconds = [Toy(Layer), Toy(Layer)], inputs(128), []
    for model, overlap in zip(pair, (True, False)):
        split(model, overlap=overlap)
    with torch.no_grad():
        for model in pair:
            model(*given)
            with vgpu.measure() as reading:
                model(*given)
            seconds.append(reading.seconds)
            assert reading.flops[A] == pytest.approx(reading.flops[B])
    assert seconds[0] < 0.85 * seconds[1]


def test_compile_float8_and_overlap_together():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    torch.compiler.reset()
    model, given = Toy(Layer, count=3), inputs()
    quantize_(model, Float8WeightOnlyConfig())
    expected = reference(model, *given)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    split(model)
    with torch.no_grad():
        assert_same([model(*given), model(*given)], [expected] * 2, exact=False)


def own_kernel():
    layer = Layer()
    layer.attention.kernel = lambda q, k, v: (q @ k.mT).softmax(-1) @ v
    return layer


def skips_the_last(self, x, table):
    return self.blocks[0](x, table)


def mixes_tokens(self, x, table):
    for block in self.blocks:
        x = block(x.roll(1, 1), table)
    return x


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Toy(own_kernel), "without an attention call"),
        (lambda: Toy(lambda: Layer(is_causal=True)), "Causal"),
        (lambda: Toy(lambda: Layer(attn_mask=torch.randn(11, 11))), "differs from query to query"),
        (lambda: Toy(Layer, body=skips_the_last), "never gathered"),
        (lambda: Toy(Layer, body=mixes_tokens), "does not match the unsplit model"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(build, message):
    model = build()
    split(model)
    for _ in range(2):
        with pytest.raises(hp.HookParallelError, match=message), torch.no_grad():
            model(*inputs())


def test_a_badly_cut_table_is_caught():
    class Slicing(Layer):
        def forward(self, x, table):
            return super().forward(x, table[: x.shape[1]])

    model = Toy(Slicing)
    split(model, hp.TokenPlan((hp.TokenBlocks("blocks", "attention", ("x",)),)))
    with pytest.raises(hp.HookParallelError, match="does not match"):
        model(*inputs())


def test_fewer_tokens_than_cards_run_whole(events):
    model, given = Toy(Layer), inputs(1)
    expected = reference(model, *given)
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, plan=PLAN), on_event=events)
    assert_same(model(*given).detach(), expected)
    assert set(events.warnings) == {"tokens_not_split"}


@pytest.mark.parametrize(
    ("device", "fault", "raised", "message"),
    [
        (B, ValueError, ValueError, B),
        (A, ValueError, ValueError, "fault"),
        (A, KeyboardInterrupt, KeyboardInterrupt, None),
        (B, None, hp.HookParallelError, "waited"),
    ],
)
def test_a_lane_that_fails_or_stalls_ends_the_call(device, fault, raised, message):
    def misbehave(block, args):
        if armed and str(args[0].device) == device:
            if fault:
                raise fault("fault")
            threading.Event().wait(1.5)

    model, given, armed = Toy(Layer), inputs(), False
    expected = copy.deepcopy(model).to(A)(*given).detach()
    model.blocks[2].register_forward_pre_hook(misbehave)
    split(model, timeout=60 if fault else 1)
    with torch.no_grad():
        model(*given)
        armed = True
        with pytest.raises(raised, match=message):
            model(*given)
        armed = False
        assert_same(model(*given), expected, exact=False)


@pytest.mark.virtual
def test_two_gloo_processes_under_torchrun(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = subprocess.run(
        [*launcher, "-m", "tests.support.ranks", tmp_path / "store"], capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("matched") == 2 * len(models.TOKEN_FAMILIES)
    assert "rank 0 was told while its peer was alive" in result.stdout


class Hungry(Layer):
    """Runs out of memory on over 16 tokens."""

    def forward(self, x, table):
        if x.shape[1] > 16:
            raise torch.OutOfMemoryError("too many tokens")
        return super().forward(x, table)


@pytest.mark.parametrize(("tokens", "warning"), [(24, "split_unchecked"), (1, "tokens_not_split")])
def test_a_call_that_could_not_be_checked_does_not_pass_for_checked(tokens, warning, events, no_gradients):
    model = Toy(Hungry, body=mixes_tokens)
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, plan=PLAN), on_event=events)
    model(*inputs(tokens)), model(*inputs(tokens))
    assert events.warnings == [warning] and not events.named("split_checked")
    with pytest.raises(hp.HookParallelError, match="does not match"):
        model(*inputs(11))


def test_a_small_call_vouches_for_larger_ones(events, no_gradients):
    model = Toy(Hungry)
    hp.install(model, hp.SequenceParallel({A: 1, B: 1}, plan=PLAN), on_event=events)
    model(*inputs(11)), model(*inputs(24))
    assert len(events.named("split_checked")) == 1 and not events.warnings


def test_a_warm_up_call_of_zeros_does_not_hide_a_wrong_plan():
    model = Toy(Layer, body=mixes_tokens)
    split(model)
    with pytest.raises(hp.HookParallelError, match="does not match"):
        model(*(torch.zeros_like(tensor) for tensor in inputs()))


@pytest.mark.parametrize("cards", [[A, B], pytest.param([A, B, C], marks=pytest.mark.cards(3))], ids=["two", "three"])
@pytest.mark.parametrize("family", models.TOKEN_FAMILIES)
def test_compiled_blocks_with_float8_weights_stay_compiled(family, cards, events, no_gradients):
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    def backend(graph, example):
        return lambda *given: ran.update(str(each.device) for each in given if torch.is_tensor(each)) or graph(*given)

    torch.compiler.reset()
    (model, given), ran = models.TOKEN_FAMILIES[family](), set()
    blocks = [each for each in model.modules() if type(each).__name__.endswith("TransformerBlock")]
    for block in blocks:
        quantize_(block, Float8WeightOnlyConfig())
    given = to(A, given)
    expected = reference(model, **given)
    for block in blocks:
        block.compile(backend=backend, dynamic=False)  # the virtual cards' attention needs fixed shapes
    hp.install(model, hp.SequenceParallel(dict.fromkeys(cards, 1)), on_event=events)
    with torch._dynamo.config.patch(recompile_limit=64):
        assert_same([model(**given), model(**given)], [expected] * 2, exact=False)
    assert ran >= set(cards) and not events.warnings

    blocks[0].register_forward_hook(lambda *_: None)  # nobody vouches for a hooked model
    ran.clear()
    assert_same(model(**given), expected, exact=False)
    assert not ran and events.warnings == ["compile_skipped"]


@pytest.mark.parametrize("by_rows", [False, True])
def test_replicas_take_turns_in_the_first_call_of_a_size(by_rows, no_gradients):
    def tune(*_):
        inside.append(None)
        threading.Event().wait(0.02)
        crowds.append(len(inside))
        inside.pop()

    model, inside, crowds = Toy(Layer, count=2), [], []
    for block in model.blocks:
        block.attention.k.register_forward_hook(tune)
    hp.install(model, hp.Replicate({A: 1, B: 1}, per_row="x")) if by_rows else split(model)
    model(*inputs(11)), model(*inputs(12))
    assert set(crowds) == {1}
