"""A forked child has none of its parent's threads, and shares its open files."""

import multiprocessing
import sys

import pytest
import torch

import hookparallel as hp
from tests.support.models import Toy, place, sample, save
from tests.support.rig import assert_same, reference

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork"),
    pytest.mark.usefixtures("no_gradients"),
]


def in_a_child(action):
    """What the action returns, or the message of its error."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            sender.send(action())
        except hp.HookParallelError as error:
            sender.send(str(error))

    child = context.Process(target=run)
    child.start()
    answer = receiver.recv() if receiver.poll(5) else "no answer"
    child.kill()
    child.join()
    return answer


@pytest.mark.parametrize("mode", ["disk", "batch", "micro-batches"])
def test_a_child_is_told_to_place_the_model_itself(mode, tmp_path):
    model, x = Toy(), sample()
    expected = reference(model, x)
    place(mode, model, tmp_path)
    model(x)
    for action in (lambda: model(x).tolist(), lambda: hp.uninstall(model)):
        assert "before this process was forked" in in_a_child(action)
    assert_same(model(x), expected, exact=mode == "disk")


def test_a_model_that_is_whole_in_ram_runs_in_a_child(tmp_path):
    model, x = Toy(), sample(device="cpu")
    expected = model(x).tolist()
    hp.install(model, "cpu", weights=save(model, tmp_path / "model.safetensors"))
    assert in_a_child(lambda: model(x).tolist()) == expected


def test_a_child_streams_a_model_that_it_placed_itself(tmp_path):
    model, x = Toy(), sample(device="cpu")
    expected, path = model(x), save(model, tmp_path / "model.safetensors")

    def place_and_call():
        hp.install(model, {"": {"compute": "cpu", "store": "disk"}}, weights=path)
        return model(x).tolist()

    assert_same(torch.tensor(in_a_child(place_and_call)), expected)
