import pytest
import torch
from torch import nn

import hookparallel as hp
from tests.support.layers import LAYERS
from tests.support.models import EXACT_MODES, WIDTH, Block, Toy, place, sample
from tests.support.rig import A, B, assert_same, reference


class Counting:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def block_calls(installation):
    return sum(row["block_calls"] for row in installation.report()["devices"].values())


@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize("mode", [*EXACT_MODES, "replicas"])
def test_blocks_compile_whole_and_once(mode, compiled_first, tmp_path):
    model, x, backend = Toy(count=12), sample(), Counting()
    expected = reference(model, x)
    steps = [
        lambda: place(mode, model, tmp_path),
        lambda: [b.compile(backend=backend, fullgraph=True) for b in model.blocks],
    ]
    for step in reversed(steps) if compiled_first else steps:
        step()
    with torch.no_grad():
        model(x)
        graphs = backend.graphs
        for _ in range(3):
            assert_same(model(x), expected, exact=False)
    assert backend.graphs == graphs
    assert 1 <= graphs <= {"pipeline": 2, "replicas": 4}.get(mode, 1)


@pytest.mark.parametrize("mode", ["batch", "micro-batches"])
def test_sharded_tensors_say_that_they_run_blocks_uncompiled(mode, events, no_gradients):
    model, x, backend = Toy(), sample(), Counting()
    expected = reference(model, x)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    with place(mode, model, on_event=events):
        assert_same(model(x), expected, exact=False)
    assert (backend.graphs, events.warnings) == (0, ["compile_skipped"])
    model.to(A)(x)
    assert backend.graphs == 1


def test_a_whole_compiled_model_is_not_sharded(events, no_gradients):
    model, x = Toy(), sample()
    expected, compiled = reference(model, x), torch.compile(model, backend="eager")
    place("batch", model, on_event=events)
    assert_same(compiled(x), expected)
    assert "Compile its blocks" in events.named("batch_not_split")[0]["reason"]


class Float8Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = LAYERS["torchao float8"]()

    def forward(self, x):
        return self.layer(x).tanh()


def test_float8_weights_stream_without_recompiling():
    from torch._dynamo.utils import counters

    def build():
        torch.manual_seed(1)
        return Toy(Float8Block, count=4).requires_grad_(False)

    model, x = build(), torch.randn(2, 256).to(A)
    expected = build().to(A)(x)
    hp.install(model, {"": {"compute": A, "store": "cpu"}, "blocks.0": A})
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    counters.clear()
    with torch.no_grad():
        for _ in range(3):
            assert_same(model(x), expected, exact=False)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("order", ["compile, install", "install, compile", "another instance first"])
@pytest.mark.parametrize("kind", [Toy, lambda: nn.Sequential(*Toy().blocks)], ids=["own class", "Sequential"])
@pytest.mark.parametrize(
    "placement",
    [{"": A}, hp.Pipeline({A: 1, B: 1}), {"": {"compute": A, "store": "cpu"}}],
    ids=["resident", "pipeline", "ram"],
)
def test_a_whole_compiled_model_runs_its_hooks(order, kind, placement):
    model, x = kind().to(A), sample()
    expected, compiled = reference(model, x), torch.compile(model, backend="eager")
    with torch.no_grad():
        if order != "install, compile":
            (compiled if order == "compile, install" else torch.compile(kind().to(A), backend="eager"))(x)
        with hp.install(compiled, placement) as installation:
            for _ in range(2):
                assert_same(compiled(x), expected)
            assert block_calls(installation) == 12
        assert_same(compiled(x), expected)


def test_hooks_skipped_through_another_instances_cache_are_noticed(events):
    model, x = Toy(), sample()
    expected = reference(model, x)
    installation = hp.install(model, {"": A}, on_event=events)
    with torch.no_grad():
        other = Toy().to(A)
        other.register_forward_hook(lambda *_: None)  # so that its forward is compiled by itself, as the model's is
        torch.compile(other, backend="eager")(x)
        compiled = torch.compile(model, backend="eager")
        assert_same([compiled(x), compiled(x)], [expected] * 2)
    assert (events.warnings, block_calls(installation)) == (["hook_never_fired"], 6)


@pytest.mark.parametrize("mode", ["pipeline", "all streamed"])
def test_calls_that_a_step_cache_skips_compile_nothing_again(mode, events):
    model, backend = Toy(body=lambda m, x, skip: x if skip else nn.Sequential.forward(m.blocks, x)), Counting()
    place(mode, model, on_event=events)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    with torch.no_grad():
        for step in range(10):
            model(sample(), step % 2)
    assert backend.graphs == (2 if mode == "pipeline" else 1) and not events.warnings


class CompiledInside(Block):
    def forward(self, x):
        return super().forward(x) + compiled_linear(x, self.down.weight[:, :WIDTH], self.down.bias)


compiled_linear = torch.compile(lambda x, weight, bias: x @ weight + bias.data, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("mode", ["ram", "batch"])
def test_a_block_may_hand_its_weights_to_a_compiled_function(mode):
    model, x = Toy(CompiledInside), sample()
    expected = reference(model, x)
    with place(mode, model, strict=True), torch.no_grad():
        assert_same([model(x), model(x)], [expected] * 2, exact=False)
