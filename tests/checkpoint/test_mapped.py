"""Weights that the model's own loader left mapped from a file."""

import os
import sys

import pytest
import torch

import hookparallel as hp
from tests.support import models
from tests.support.models import Toy, sample
from tests.support.rig import A, assert_same, reference, to, weight_bytes

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not list mappings"),
]
ON_DISK = {"": {"compute": A, "store": "disk"}}


@pytest.fixture
def mapped(tmp_path):
    source, path = Toy(), tmp_path / "model.pt"
    torch.save(source.state_dict(), path)
    model = Toy()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return source, model, path


def addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


def held(installation):
    return {name: row["weight_bytes"] for name, row in installation.report()["devices"].items() if row["weight_bytes"]}


def test_they_rest_on_disk_as_they_are(mapped):
    source, model, _ = mapped
    before, x = addresses(model), sample()
    with hp.install(model, ON_DISK, strict=True) as installation:
        assert_same(model(x), reference(source, x))
        assert held(installation) == {"disk": weight_bytes(model)} and addresses(model) == before
    assert addresses(model) == before


def test_the_plan_agrees_and_counts_no_ram(mapped):
    _, model, _ = mapped
    request = hp.Offload(A, {A: weight_bytes(model) // 2, "disk": "*"})
    planned = hp.plan(model, request)
    installation = hp.install(model, request)
    assert installation.placement.rows == planned.rows and set(held(installation)) == {A, "disk"}


def test_uninstall_returns_to_the_mapping_all_but_what_was_edited(mapped):
    source, model, _ = mapped
    before = addresses(model)
    with hp.install(model, {"": A, "blocks.3-5": {"store": "disk"}}):
        for each in (model, source):
            each.blocks[0].up.weight.data[7, 5].add_(1)
            each.blocks[4].up.weight.data[7, 5].add_(1)
        assert_same(model(x := sample()), reference(source, x))
    assert_same(model.state_dict(), source.state_dict(), exact=True)
    assert sum(now != then for now, then in zip(addresses(model), before)) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a file that is mapped")
def test_a_file_that_shrinks_is_never_touched(mapped):
    source, model, path = mapped
    hp.install(model, ON_DISK)
    hp.install(model, A)
    os.truncate(path, 10)
    assert_same(model(x := sample()), reference(source, x))
    hp.uninstall(model)
    assert_same(model.state_dict(), source.state_dict(), exact=True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a file that is mapped")
def test_a_file_that_changes_under_resting_weights_is_an_error(mapped):
    _, model, path = mapped
    hp.install(model, ON_DISK)
    os.truncate(path, 10)
    with pytest.raises(hp.HookParallelError, match="was changed while weights are mapped"):
        model(sample())
    hp.uninstall(model)


def test_weights_in_ram_are_not_taken_for_mapped():
    model = Toy()
    for parameter in model.parameters():
        parameter.data = torch.from_numpy(parameter.detach().numpy().copy())
    with pytest.raises(hp.HookParallelError, match="Pass weights="):
        hp.install(model, ON_DISK)


@pytest.mark.skipif(sys.platform == "win32", reason="transformers reads its files into RAM there")
@pytest.mark.parametrize("build", [models.llama, models.flux])
def test_after_the_librarys_own_from_pretrained(build, tmp_path):
    source, inputs = build()
    source.save_pretrained(tmp_path)
    model, inputs = type(source).from_pretrained(tmp_path), to(A, inputs)
    installation = hp.install(model, hp.Offload(A, {A: weight_bytes(model) // 2, "disk": "*"}), strict=True)
    assert_same(model(**inputs)[0], reference(source, **inputs)[0])
    assert held(installation)["disk"] > weight_bytes(model) / 3
