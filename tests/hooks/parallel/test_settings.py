"""What has a call checked again, what does not, and what a check must leave alone."""

import contextvars
import gc
import random
import threading

import numpy
import pytest
import torch
from torch import nn

from tests.models import WIDTH, Block, Toy, place, sample
from tests.pairs import Pair
from tests.rig import A, B

pytestmark = pytest.mark.usefixtures("no_gradients")


def mixing_from_a_block(m, x):
    for index, block in enumerate(m.blocks):
        x = block(x)
        if index >= m.start or index in m.mixing:
            x = x - x.mean(0)
    return x


@pytest.mark.parametrize("edit", [lambda m: setattr(m, "start", 3), lambda m: m.mixing.append(3)])
def test_a_number_that_the_user_changes_has_the_call_checked_again(edit):
    pair = Pair(Toy(body=mixing_from_a_block), prepare=lambda m: vars(m).update(start=99, mixing=[8]))
    assert pair.is_split_and_right(sample(4))
    pair.each(edit)
    assert not pair.is_split_and_right(sample(4))


def test_settings_that_take_turns_keep_their_own_verdicts():
    pair = Pair(Toy(body=mixing_from_a_block), prepare=lambda m: vars(m).update(mixing=[]))
    for start in [99, 3] * 6:
        pair.each(lambda m, start=start: setattr(m, "start", start))
        assert pair.is_split_and_right(sample(4)) == (start == 99)


def test_a_list_that_a_hook_reads_is_a_setting():
    rows = []

    def blank(module, args, output):
        return output.index_fill(0, torch.tensor(rows, dtype=torch.long).to(output.device), 0)

    pair = Pair(Toy(), prepare=lambda m: m.blocks[1].register_forward_hook(blank))
    assert pair.is_split_and_right(sample(4))
    rows.append(0)
    assert not pair.is_split_and_right(sample(4))


@pytest.mark.parametrize("kind", ["attribute", "context variable"])
def test_a_counter_or_an_id_is_checked_only_a_few_times(kind, events):
    pair, request = Pair(Toy(), on_event=events), contextvars.ContextVar("request")

    def call(step):
        if kind == "attribute":
            pair.each(lambda m: setattr(m, "step", step + 2))
        else:
            request.set(f"request {step}")
        return pair.is_split_and_right(sample(4))

    assert all(contextvars.copy_context().run(call, step) for step in range(12))
    assert len(events.named("split_checked")) == 4


class Halved(Block):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize(
    "edit", [lambda m: setattr(m[2], "__class__", Halved), lambda m: m.add_module("0", m._modules.pop("0"))]
)
def test_a_new_class_or_order_reaches_the_replica(edit):
    pair = Pair(nn.Sequential(*(Block() for _ in range(4))))
    assert pair.is_split_and_right(sample(4))
    pair.each(edit)
    assert pair.is_split_and_right(sample(4))


def test_a_global_hook_has_the_call_checked_again():
    pair = Pair(Toy())
    assert pair.is_split_and_right(sample(4))
    with nn.modules.module.register_module_forward_hook(
        lambda m, _, y: y - y.mean(0) if type(m) is nn.LayerNorm else y
    ):
        assert not pair.is_split_and_right(sample(4))


class StepObject:
    step = 0

    def __init__(self):
        self.step = 0

    def __call__(self, module, args, output):
        self.step += 1
        return output * (2 if self.step <= 2 else 1)


def step_closure():
    step = 0

    def hook(module, args, output):
        nonlocal step
        step += 1
        return output * (2 if step <= 2 else 1)

    return hook


def step_list():
    step = [0]

    def hook(module, args, output):
        step[0] += 1
        return output * (2 if step[0] <= 2 else 1)

    return hook


@pytest.mark.parametrize("make", [StepObject, step_closure, step_list])
def test_a_hook_that_steers_by_its_count_runs_once_a_call(make, events):
    pair = Pair(Toy(), prepare=lambda m: m.blocks[1].register_forward_hook(make()), on_event=events)
    assert not any(pair.is_split_and_right(sample(4)) for _ in range(4))
    assert "blocks.1 counts its calls" in events.named("batch_not_split")[0]["reason"]


def test_a_count_that_the_model_holds_may_be_split():
    def add_hook(model):
        model.counter = StepObject()
        model.blocks[1].register_forward_hook(model.counter.__call__)

    pair = Pair(Toy(), prepare=add_hook)
    assert all(pair.is_split_and_right(sample(4)) for _ in range(4))


def test_a_hook_that_only_counts_does_not_stop_a_split(events):
    calls = [0]

    def count(*_):
        calls[0] += 1

    pair = Pair(Toy(), prepare=lambda m: m.blocks[1].register_forward_hook(count), on_event=events)
    assert all(pair.is_split_and_right(sample(4)) for _ in range(3))


@pytest.mark.parametrize("make", [random.Random, numpy.random.default_rng, numpy.random.RandomState])
def test_a_trial_leaves_the_models_own_generator_alone(make):
    pair = Pair(Toy(body=lambda m, x: m.blocks[0](x) * m.rng.random()), prepare=lambda m: setattr(m, "rng", make(0)))
    assert not any(pair.is_split_and_right(sample(4)) for _ in range(2))


def test_a_value_in_a_thread_local_is_not_lost():
    local = threading.local()
    model = Toy(body=lambda m, x: m.blocks[0](x) * getattr(m.local, "gain", 1))
    pair = Pair(model, prepare=lambda m: setattr(m, "local", local))
    assert pair.is_split_and_right(sample(4))
    local.gain = 2
    assert not pair.is_split_and_right(sample(4))


def test_state_that_only_the_replicas_rows_would_set_is_not_lost():
    def body(m, x):
        y = m.blocks[0](x) / (1 + len(m.overflows))
        if x.abs().max() > 50:
            m.overflows.append(1)
        return y

    pair = Pair(Toy(body=body), prepare=lambda m: setattr(m, "overflows", []))
    last_row_large = sample(4) * torch.tensor([[1.0], [1], [1], [100]]).to(A)
    assert [pair.is_split_and_right(x) for x in (sample(4), last_row_large, sample(4))] == [True, False, True]


def test_an_object_that_owns_a_resource_is_never_copied(tmp_path):
    class Writer:
        def __init__(self):
            self.file = (tmp_path / "log").open("w")

        def __del__(self):
            self.file.close()

    pair = Pair(Toy(), prepare=lambda m: setattr(m, "writer", Writer()))
    assert all(pair.is_split_and_right(sample(4)) for _ in range(2))
    gc.collect()
    assert not pair.model.writer.file.closed


def test_a_check_does_not_undo_another_threads_work_on_a_server():
    class Server:
        def __init__(self):
            self.lock, self.jobs = threading.Lock(), []

    def body(m, x):
        thread = threading.Thread(target=m.server.jobs.append, args=[len(calls)])
        calls.append(thread.start())
        thread.join()
        return m.blocks[0](x)

    calls, model = [], Toy(body=body)
    model.server = Server()
    installation = place("batch", model)
    model(sample(4))
    assert len(model.server.jobs) == len(calls) > 2 and installation.report()["devices"][B]["share"]


def test_a_large_buffer_crosses_to_the_replica_only_when_it_is_edited():
    def add_table(model):
        model.register_buffer("table", torch.ones(1024, WIDTH).to(next(model.parameters()).device), persistent=False)

    pair = Pair(Toy(body=lambda m, x: m.blocks[0](x) * m.table[5]), prepare=add_table)
    crossed = []
    for edit in (None, None, lambda m: m.table.mul_(2), None):
        pair.each(edit or id)
        assert pair.is_split_and_right(sample(4))
        crossed.append(sum(pair.installation.report()["moved_last_call"].values()) > pair.model.table.nbytes)
    assert crossed[1:] == [False, True, False]


def test_a_backward_from_what_a_hook_captured_on_the_replica_raises():
    model, captured = Toy().requires_grad_(False), {}
    model.blocks[0].register_forward_hook(lambda m, args, output: captured.update({str(output.device): output}))
    place("batch", model)
    with torch.enable_grad():
        for _ in range(50):  # this thread's graph gets ahead of the worker's
            torch.ones(1, requires_grad=True) * 2
        model(sample(4).requires_grad_())
        with pytest.raises(RuntimeError, match="uninstall"):
            captured[B].sum().backward()
