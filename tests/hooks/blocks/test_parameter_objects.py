"""Edits of a Parameter that change neither its address nor its version."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import hookparallel as hp
from tests.support.models import WIDTH, Block, Toy, place, sample
from tests.support.pairs import Pair
from tests.support.rig import A

pytestmark = pytest.mark.usefixtures("no_gradients")
modes = pytest.mark.parametrize("mode", ["batch", "streamed batch", "all streamed"])


def transpose(model):
    for block in model.blocks:
        block.weight.data = block.weight.data.t()


def truncate(model):
    for block in model.blocks:
        block.up.weight.data, block.up.bias.data = block.up.weight.data[:8], block.up.bias.data[:8]
        block.down.weight.data = block.down.weight.data[:, :8]


@modes
@pytest.mark.parametrize(("block", "edit"), [(lambda: nn.Linear(WIDTH, WIDTH), transpose), (Block, truncate)])
def test_another_view_of_the_same_memory_is_a_new_weight(mode, block, edit):
    pair = Pair(Toy(block), mode)
    pair.is_split_and_right(sample(4))
    pair.each(edit)
    assert pair.is_split_and_right(sample(4)) == ("batch" in mode)


class TransposedOnce(nn.Linear):
    done = False

    def forward(self, x):
        if not self.done:
            self.weight.data, self.done = self.weight.data.t(), True
        return super().forward(x)


class ScaledOnce(nn.Linear):
    def forward(self, x):
        if not getattr(self.weight, "scaled", False):
            self.weight.data.mul_(2)
            self.weight.scaled = True
        return super().forward(x)


@modes
@pytest.mark.parametrize("layer", [TransposedOnce, ScaledOnce])
def test_what_a_forward_does_to_its_parameter_once_is_done_once(mode, layer):
    pair = Pair(Toy(lambda: layer(WIDTH, WIDTH)), mode)
    assert [pair.is_split_and_right(sample(4)) for _ in range(3)] == ["batch" in mode] * 3


class Gained(Block):
    def forward(self, x):
        return super().forward(x) * self.up.weight.gain


@modes
def test_an_attribute_of_a_parameter_reaches_its_copies(mode):
    pair = Pair(Toy(Gained), mode)
    for gain in (0.9, 0.5):
        pair.each(lambda m, gain=gain: [setattr(block.up.weight, "gain", gain) for block in m.blocks])
        assert pair.is_split_and_right(sample(4)) == ("batch" in mode)


@modes
def test_weights_that_were_made_in_inference_mode_can_be_edited(mode):
    with torch.inference_mode():
        pair, other = Pair(Toy(), mode), Toy().state_dict()
        objects = list(pair.model.parameters())
        for edit in (id, lambda m: [p.mul_(0.5) for p in m.parameters()], lambda m: m.load_state_dict(other)):
            pair.each(edit)
            assert pair.is_split_and_right(sample(4)) == ("batch" in mode)
    hp.uninstall(pair.model)
    assert all(now is then and now.is_inference() for now, then in zip(pair.model.parameters(), objects))


def test_one_compiled_module_hides_no_write_in_the_others():
    class Decaying(Block):
        def forward(self, x):
            self.up.weight.data.mul_(0.5)
            return super().forward(x)

    def add_compiled(model):
        model.extra = nn.ReLU()
        model.extra.compile(backend="eager")

    pair = Pair(Toy(Decaying), "all streamed", add_compiled)
    assert not any(pair.is_split_and_right(sample(4)) for _ in range(3))


def test_pruning_twice_works_where_nothing_streams():
    pair = Pair(Toy())
    for _ in range(2):
        pair.each(lambda m: [prune.l1_unstructured(block.up, "weight", 0.5) for block in m.blocks])
        assert pair.is_split_and_right(sample(4))
    assert str(pair.model.blocks[0].up.weight.device) == A


def test_a_copy_that_is_made_during_a_call_is_a_plain_parameter():
    copies = []
    model = Toy(body=lambda m, x: copies.append(copy.deepcopy(m.blocks[5].up.weight)) or m.blocks[0](x))
    place("all streamed", model)
    model(sample())
    assert type(copies[0]) is nn.Parameter and torch.equal(copies[0], model.blocks[5].up.weight)
