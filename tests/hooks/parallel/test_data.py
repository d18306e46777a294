import copy
import dataclasses
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import hookparallel as hp
from hookparallel.utils import trees
from hookparallel.utils.sizes import apportion
from tests.support import models
from tests.support.models import WIDTH, Block, Toy, place, sample
from tests.support.rig import A, B, C, allocated, assert_same, reference, to, vgpu, weight_bytes


def rows_of(installation):
    return [
        row["share"]
        for name, row in installation.report()["devices"].items()
        if row["block_calls"] or row["copy_bytes"]
    ]


@pytest.mark.parametrize(
    "shares", [{A: 2, B: 1}, pytest.param({A: 2, B: 3, C: 1.5}, marks=pytest.mark.cards(3))], ids=["two", "three"]
)
@pytest.mark.parametrize("family", [models.flux, models.wan, models.unet, models.llama])
def test_batches_one_to_seven_match(family, shares):
    model = family()[0]
    plain = copy.deepcopy(model).to(A)
    installation = hp.install(model, hp.Replicate(shares))
    for batch in range(1, 8):
        inputs = to(A, family(batch)[1])
        with torch.inference_mode():
            assert_same(model(**inputs), plain(**inputs), exact=False)
        assert rows_of(installation) == apportion(batch, list(shares.values()))
    assert [warning["event"] for warning in installation.report()["warnings"]] == ["batch_not_split"]


@given(st.integers(1, 40), st.lists(st.floats(0.1, 10), min_size=1, max_size=4))
def test_no_move_of_one_row_ends_sooner(count, speeds):
    rows = apportion(count, speeds)
    assert (sum(rows), rows[0] >= 1) == (count, True)
    slowest = max(range(len(rows)), key=lambda lane: rows[lane] / speeds[lane])
    if (slowest, rows[0]) != (0, 1):
        assert all(
            (rows[lane] + 1) / speeds[lane] >= rows[slowest] / speeds[slowest] - 1e-9 for lane in range(len(rows))
        )


@dataclasses.dataclass
class Box:
    content: object


def nested(leaves):
    def grow(inner):
        some = st.lists(inner, min_size=1, max_size=3)
        return some | some.map(tuple) | inner.map(Box) | st.dictionaries(st.sampled_from("abc"), inner, min_size=1)

    return st.recursive(leaves, grow, max_leaves=4)


@settings(max_examples=60)
@given(tree=nested(st.sampled_from(["rows", "table", "scalar", "text"])), batch=st.integers(2, 5))
def test_scatter_and_gather_over_nested_arguments(tree, batch):
    def body(self, x, tree):
        x = self.blocks[0](x)
        return x, trees.map_tensors(tree, lambda t: x + t if t.dim() == 2 else x * t.sum()), "constant"

    makers = {
        "rows": lambda: sample(batch),
        "table": lambda: torch.randn(batch).to(A),
        "scalar": lambda: torch.randn(()).to(A),
    }
    tree = trees.rebuild(tree, lambda _, node: makers[node]() if isinstance(node, str) and node in makers else node)
    model, x = Toy(count=1, body=body), sample(batch)
    expected = reference(model, x, tree)
    with hp.install(model, hp.Replicate({A: 1, B: 1}), strict=True), torch.no_grad():
        output = model(x, tree=tree)
    assert_same(output, expected, exact=False)
    assert [(path, type(node)) for path, node in trees.walk(output)] == [
        (path, type(node)) for path, node in trees.walk(expected)
    ]


def test_lists_with_one_entry_a_sample():
    def body(self, x, names):
        return [self.blocks[0](row) * len(name) for row, name in zip(x, names)]

    model, x, names = Toy(body=body), [sample(4) for _ in range(3)], ["a", "bb", "ccc"]
    expected = reference(model, x, names)
    for per_row, rows in [(None, [3, 0]), (["x", "names"], [2, 1])]:  # without it, only tensors have rows
        installation = hp.install(model, hp.Replicate({A: 1, B: 1}, per_row=per_row))
        with torch.no_grad():
            assert_same(model(x, names=names), expected, exact=False)
        assert rows_of(installation) == rows


def mixes_rows(self, x):
    return self.blocks[0](x - x.mean(0))


def returns_a_mean(self, x):
    return self.blocks[0](x), x.mean()


def keeps_a_batch_statistic(self, x):
    self.seen.add_(x.sum())
    return self.blocks[0](x)


@pytest.mark.parametrize("body", [mixes_rows, returns_a_mean, keeps_a_batch_statistic])
def test_a_model_that_mixes_rows_is_split_all_the_same(body, events):
    model = Toy(count=1, body=body)
    model.register_buffer("seen", torch.zeros(1))
    plain = copy.deepcopy(model).to(A)
    place("batch", model, on_event=events)
    with torch.no_grad():
        for x in (torch.zeros(4, WIDTH).to(A), sample(4)):
            assert_same((model(x), model.seen), (plain(x), plain.seen), exact=False)
    assert not events.warnings and hp.installation_of(model).report()["split_share"] == 1


def test_side_effects_happen_once():
    def body(self, x, notes):
        self.calls += 1
        self.history.append(len(self.history))
        self.count.add_(1)
        notes["index"] = notes.get("index", 0) + 1
        return self.blocks[0](x.add_(1)) + self.count + len(self.history) + self.calls

    model, ours, theirs = Toy(count=1, body=body), (x := sample(4), {}), (x.clone(), {})
    model.calls, model.history = 0, []
    model.register_buffer("count", torch.zeros(1))
    plain = copy.deepcopy(model).to(A)
    installation = place("batch", model, strict=True)
    with torch.no_grad():
        for _ in range(3):
            assert_same((model(*ours), ours), (plain(*theirs), theirs), exact=False)
    assert (model.calls, model.history, ours[1], rows_of(installation)) == (3, [0, 1, 2], {"index": 3}, [2, 2])


def test_generation_keeps_its_cache_whole(events):
    model, inputs = models.llama(2)
    options = {**to(A, inputs), "max_new_tokens": 3, "do_sample": False}
    expected = copy.deepcopy(model).to(A).generate(**options)
    place("batch", model, on_event=events)
    assert model.generate(**options).tolist() == expected.tolist()
    assert not events.warnings and rows_of(hp.installation_of(model)) == [1, 1]


def test_declared_arguments_go_to_replicas_and_are_validated():
    model, x, table, calls = Toy(body=lambda self, x, table: self.blocks[0](x) * table[0]), sample(2), sample(2), []
    expected = reference(model, x, table)
    model.blocks[0].register_forward_hook(lambda *_: calls.append(1) and None)
    hp.install(model, hp.Replicate({A: 1, B: 1}, per_row=["x"]))
    assert_same(model(x, table=table).detach(), expected, exact=False)
    assert len(calls) == 2
    hp.install(model, hp.Replicate({A: 1, B: 1}, per_row=["x", "table"]))
    with pytest.raises(hp.HookParallelError, match="table is declared per row, but has 3 rows"):
        model(x, table=sample(3))
    with pytest.raises(hp.HookParallelError, match="'nope', which the model's forward lacks"):
        hp.install(Block(), hp.Replicate({A: 1, B: 1}, per_row=["nope"]))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_lanes_run_at_once_in_the_callers_modes(context):
    def body(self, x):
        if len(seen) > 1:  # in the first call they take turns
            barrier.wait(10)
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_autocast_dtype(kind),
            torch.is_autocast_enabled(kind),
        )
        seen.append((modes, threading.current_thread()))
        return self.blocks[0](x)

    model, barrier, seen, kind = Toy(count=1, body=body), threading.Barrier(2), [], torch.device(A).type
    with hp.install(model, hp.Replicate({A: 1, B: 1}, per_row="x")), context(), torch.autocast(kind, torch.bfloat16):
        model(sample())
        model(sample())
    assert [len(set(column)) for column in zip(*seen)] == [1, 2]
    assert sum(thread.is_alive() for _, thread in seen) == 2  # the caller's, twice


def test_hooks_on_the_root_see_the_whole_batch_and_inner_ones_each_share():
    model, x, seen = Toy(), sample(3), []
    model.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])) or (args[0] * 2,))
    plain = copy.deepcopy(model).to(A)
    hp.install(model, hp.Replicate({A: 2, B: 1}, per_row="x"))
    for each in (model, plain):
        each.blocks[2].register_forward_hook(lambda block, _, output: output + block.norm.weight)
        each.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
        each.register_forward_hook(lambda *hooked: hooked[2] - hooked[2].mean(0))
    assert_same(model(x).detach(), plain(x).detach(), exact=False)
    assert seen == [3, 3]


def test_batch_one_and_a_bypassed_root_each_warn_once(events):
    model = Toy()
    installation = place("batch", model, on_event=events)
    for _ in range(10):
        model(sample(1))
    model.forward(sample(4))
    assert events.warnings == ["batch_not_split", "root_bypassed"]
    assert installation.report()["devices"][B]["block_calls"] == 0


@pytest.mark.virtual
@pytest.mark.parametrize("store", ["cpu", "disk"])
def test_replicas_stream_from_one_copy(store, tmp_path):
    model, x = Toy(count=24), sample(64)
    expected, total = reference(model, x), weight_bytes(model)
    budgets, base = {A: total * 3 // 4, B: total // 2}, allocated(collect=True)
    # The second card has no room for the whole batch.
    vgpu.configure(vgpu.Card(), vgpu.Card(memory=base[1] + budgets[B] + 7 * x.nbytes))
    weights = models.save(model, tmp_path / "model.safetensors")
    installation = hp.install(
        model, hp.Replicate({A: 1, B: 1}, budgets={**budgets, store: "*"}), weights=weights, strict=True
    )
    with torch.no_grad():
        assert_same([model(x), model(x)], [expected] * 2, exact=False)
    held = installation.report()["devices"]
    assert total / 2 < held[store]["weight_bytes"] < 0.65 * total
    for name, budget in budgets.items():
        assert sum(held[name][key] for key in ("weight_bytes", "copy_bytes", "buffer_bytes")) <= budget
        assert held[name]["share"] == 32
        assert held[name]["busy_seconds"] > 0


@pytest.mark.virtual
def test_a_card_too_small_for_its_replica_is_dropped(events):
    vgpu.configure(vgpu.Card(), vgpu.Card(memory=allocated(collect=True)[1] + 5000))
    model, request = Toy(), hp.Replicate({A: 1, B: 1, C: 1})
    with pytest.raises(hp.HookParallelError, match=f"{B} gets no replica"):
        hp.install(model, request, strict=True)
    assert hp.install(model, request, on_event=events).placement.devices == [A, C]
    assert events.warnings == ["replica_dropped"]


class Hungry(nn.Linear):
    """Edits its inputs, then fails on one device above a number of rows."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.limit = None

    def forward(self, x, side):
        x.add_(side.mul_(2))
        if self.limit and str(x.device) == self.limit[0] and len(x) > self.limit[1]:
            raise self.limit[2]("too many rows")
        return super().forward(x)


def hungry(*limit):
    model, x, side = Toy(Hungry, count=2), sample(8), sample(1)
    expected = reference(model, x.clone(), side.clone())
    installation = hp.install(model, hp.Replicate({A: 1, B: 1}, per_row="x"))
    model.blocks[1].limit = limit
    return (
        model,
        installation,
        torch.no_grad()(lambda: assert_same(model(x.clone(), side.clone()), expected, exact=False)),
    )


def test_rows_are_redone_when_a_worker_runs_out_of_memory():
    _, installation, check = hungry(B, 2, torch.OutOfMemoryError)
    check()
    check()
    assert rows_of(installation) == [6, 2]
    assert [warning["event"] for warning in installation.report()["warnings"]] == ["rows_redone"]


def test_the_first_cards_out_of_memory_costs_one_call():
    _, installation, check = hungry(A, 2, torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        check()
    check()
    assert rows_of(installation) == [2, 6]


class Cancel(BaseException):
    pass


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [(B, ValueError, f"{B}.*too many"), (A, ValueError, "too many"), (B, Cancel, None), (A, Cancel, None)],
)
def test_an_error_or_cancel_costs_one_call(device, error, message):
    model, installation, check = hungry(device, 0, error)
    with pytest.raises(error, match=message):
        check()
    installation.recover()
    model.blocks[1].limit = None
    check()


@pytest.mark.virtual
def test_shares_follow_measured_speed(events):
    vgpu.configure(vgpu.Card(flops=1e6), vgpu.Card(flops=3e6))
    model = Toy()
    installation = hp.install(model, hp.Replicate({A: 1, B: 1}, adapt=True), on_event=events)
    with torch.no_grad():
        for _ in range(4):
            model(sample(8))
    assert rows_of(installation) == [2, 6]
    assert "rows" in str(installation.report()) and events.named("shares_changed")[-1]["rows"] == "[2, 6]"


@pytest.mark.cards(3)
def test_a_replica_that_gets_no_row_is_warned_of(events):
    model = Toy()
    hp.install(model, hp.Replicate({A: 1, B: 1, C: 1}), on_event=events)
    with torch.no_grad():
        model(sample(2)), model(sample(2))
    assert [event["device"] for event in events.named("replica_idle")] == [C]
    assert hp.installation_of(model).report()["devices"][C]["block_calls"] == 0
