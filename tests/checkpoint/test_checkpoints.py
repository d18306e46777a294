import io
import json
import os
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import hookparallel as hp
from tests.models import Toy, sample, save
from tests.rig import A, B, allocated, assert_same, places, reference, vgpu

MIXED = {"": A, "blocks.1": B, "blocks.2": {"store": "cpu"}, "blocks.3-5": {"store": "disk"}}
ON_DISK = {"": {"compute": A, "store": "disk"}}


def empty():
    with torch.device("meta"):
        return Toy()


def write_shards(state, folder, index=True):
    names = {key: f"part-{position % 3}.safetensors" for position, key in enumerate(state)}
    for name in set(names.values()):
        save_file({key: state[key] for key in state if names[key] == name}, folder / name)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}), encoding="utf-8-sig")
    return folder / "model.safetensors.index.json"


def write_file(state, path, **options):
    save_file(state, path, **options)
    return path


FORMS = {
    "metadata and a non-ASCII path": lambda state, folder: str(
        write_file(state, folder / "模型 é.safetensors", metadata={"a": "b"})
    ),
    "index": write_shards,
    "folder with an index": lambda state, folder: write_shards(state, folder).parent,
    "folder without one": lambda state, folder: write_shards(state, folder, index=False).parent,
    "prefix among other models": lambda state, folder: write_file(
        {"vae.weight": torch.ones(1), **{f"model.diffusion_model.{key}": value for key, value in state.items()}},
        folder / "all.sft",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_loads_into_a_meta_model(form, tmp_path):
    source, model, x = Toy(), empty(), sample()
    parameters = list(model.parameters())
    with hp.install(model, MIXED, weights=FORMS[form](source.state_dict(), tmp_path), strict=True), torch.no_grad():
        assert_same(model(x), reference(source, x))
    assert_same(model.state_dict(), source.state_dict(), exact=True)
    assert all(now is before and type(now) is nn.Parameter for now, before in zip(model.parameters(), parameters))


@pytest.mark.parametrize("placement", [ON_DISK, {"": A}, {"": {"compute": "cpu", "store": "disk"}}])
def test_empty_scalar_and_fp8_tensors(placement, tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            values = [
                torch.ones(0, 3),
                torch.rand(()),
                torch.rand(3) > 0.5,
                *(torch.rand(3).to(d) for d in (torch.float8_e5m2, torch.float8_e8m0fnu, torch.double)),
            ]
            for index, value in enumerate(values):
                self.register_parameter(f"p{index}", nn.Parameter(value, requires_grad=False))

        def forward(self, x):
            return x + sum(parameter.float().sum() for parameter in self.parameters())

    source, x = Toy(Odd), sample()
    with torch.device("meta"):
        model = Toy(Odd)
    hp.install(model, placement, weights=save(source, tmp_path / "odd.safetensors"), strict=True)
    assert_same(model(x), reference(source, x))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("blocks.2.up.bias"), r"lacks 'blocks\.2\.up\.bias'"),
        (lambda state: state.update(extra=torch.ones(1)), "has 'extra', which the model lacks"),
        (lambda state: state.update({"blocks.2.up.bias": torch.ones(3)}), r"shape \(3,\).*needs \(64,\)"),
        (lambda state: state.update({"blocks.2.up.bias": torch.ones(64).int()}), "is torch.int32"),
    ],
)
def test_keys_that_do_not_match(spoil, message, tmp_path):
    state, model = Toy().state_dict(), empty()
    spoil(state)
    with pytest.raises(hp.HookParallelError, match=message):
        hp.install(model, MIXED, weights=write_file(state, tmp_path / "model.safetensors"))
    assert places(model) == {"meta"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1],
        lambda data: data[:40],
        lambda data: b"",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data + b"0",
        lambda data: data[:9] + b"]" + data[10:],
    ],
)
def test_a_truncated_or_corrupt_file(spoil, tmp_path):
    path = save(Toy(), tmp_path / "model.safetensors")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(hp.HookParallelError, match="truncated, corrupt"):
        hp.install(empty(), MIXED, weights=path)


def test_paths_that_lead_to_no_checkpoint(tmp_path):
    (tmp_path / "escape.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    for path, message in (
        (tmp_path, "no .safetensors"),
        (tmp_path / "none", "missing"),
        (tmp_path / "escape.json", "own folder"),
    ):
        with pytest.raises(hp.HookParallelError, match=message):
            hp.install(empty(), MIXED, weights=path)


def test_two_copies_in_one_file_need_a_prefix(tmp_path):
    sources, model, x = {"model": Toy(), "ema": Toy()}, empty(), sample()
    path = save(nn.ModuleDict(sources), tmp_path / "both.safetensors")
    with pytest.raises(hp.HookParallelError, match="prefix="):
        hp.install(model, MIXED, weights=path)
    hp.install(model, MIXED, weights=path, prefix="ema")
    assert_same(model(x).detach(), reference(sources["ema"], x))


def test_the_files_dtype_is_kept_with_a_warning(tmp_path, events):
    source, model, x = Toy().bfloat16(), empty(), sample().bfloat16()
    hp.install(model, MIXED, weights=save(source, tmp_path / "model.safetensors"), on_event=events)
    assert_same(model(x).detach(), reference(source, x))
    assert events.warnings == ["dtype_differs"]


def overwrite_keeping_the_time(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a file that is mapped")
@pytest.mark.parametrize(
    "change",
    [lambda path: os.truncate(path, 100), lambda path: save(Toy(), path), os.remove, overwrite_keeping_the_time],
)
def test_a_file_changed_between_calls(change, tmp_path):
    source, model, x = Toy(), empty(), sample()
    path = save(source, tmp_path / "model.safetensors")
    hp.install(model, ON_DISK, weights=path)
    model(x)
    change(path)
    for use in (lambda: model(x), model.state_dict):
        with pytest.raises(hp.HookParallelError, match="was changed"):
            use()
    hp.install(model, ON_DISK, weights=save(source, tmp_path / "fresh.safetensors"))
    assert_same(model(x).detach(), reference(source, x))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to change a file that is mapped")
def test_a_file_that_shrinks_during_a_call_does_not_kill_the_process(tmp_path, events):
    model, path = empty(), save(Toy(), tmp_path / "model.safetensors")
    hp.install(model, ON_DISK, weights=path, on_event=events)
    model.blocks[0].register_forward_hook(lambda *_: os.truncate(path, 100))
    with pytest.raises(hp.HookParallelError, match="was changed"):
        model(sample())
    hp.uninstall(model)
    assert (places(model), events.warnings) == ({"meta"}, ["weights_lost"])


@pytest.mark.parametrize("touch", [lambda path: path.chmod(0o444), lambda path: os.link(path, path.with_name("link"))])
def test_a_change_of_metadata_is_no_change_of_the_file(touch, tmp_path, events):
    source, model, x = Toy(), empty(), sample()
    path = save(source, tmp_path / "model.safetensors")
    with hp.install(model, ON_DISK, weights=path, on_event=events), torch.no_grad():
        for _ in range(2):
            assert_same(model(x), reference(source, x))
            path.chmod(0o644)
        touch(path)
    assert_same(model.state_dict(), source.state_dict(), exact=True)
    assert not events.warnings


def test_a_weight_on_disk_can_be_wrapped_in_a_new_parameter(tmp_path):
    source, model = Toy(), empty()
    hp.install(model, ON_DISK, weights=save(source, tmp_path / "model.safetensors"))
    assert nn.Parameter(model.blocks[0].up.weight).tolist() == source.blocks[0].up.weight.tolist()


def test_uninstall_maps_what_is_unchanged_and_keeps_what_was_edited(tmp_path):
    import psutil

    source, model = Toy(), empty()
    path = save(source, tmp_path / "model.safetensors")
    with hp.install(model, MIXED, weights=path):
        for each in (model, source):
            each.blocks[0].up.weight.data.add_(1)
    assert_same(model.state_dict(), source.state_dict(), exact=True)
    assert [name for name, p in model.named_parameters() if p.untyped_storage().resizable()] == ["blocks.0.up.weight"]
    del model, each
    allocated(collect=True)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.virtual
def test_each_tensor_goes_straight_to_its_place_and_can_return_to_disk(tmp_path):
    source, model, x = Toy(), empty(), sample()
    with vgpu.measure() as reading:
        hp.install(model, {"": B}, weights=save(source, tmp_path / "model.safetensors"))
    assert list(reading.bytes) == [f"cpu>{B}"]
    installation = hp.install(model, ON_DISK, strict=True)
    assert_same(model(x).detach(), reference(source, x))
    assert [name for name, row in installation.report()["devices"].items() if row["weight_bytes"]] == ["disk"]


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    hp.install(empty(), MIXED, weights=save(Toy(), tmp_path / "model.safetensors"))
    assert "Loading weights" in terminal.getvalue()


@pytest.mark.parametrize("cores", [1, 2, 3, 8])
def test_reads_that_threads_share_give_the_same_bytes(cores, tmp_path, monkeypatch):
    monkeypatch.setattr("hookparallel.checkpoint.file._SMALLEST_SHARE", 100)
    monkeypatch.setattr("os.cpu_count", lambda: cores)
    model, x = Toy(), sample()
    expected, path = reference(model, x), save(model, tmp_path / "model.safetensors")
    hp.install(model.to("meta"), {"": A, "blocks.1-4": {"store": "disk"}}, weights=path)
    assert_same(model(x).detach(), expected)
