import io
import json
import mmap
import os
import pickle
import struct
import sys
import zipfile

import psutil
import pytest
import safetensors.torch
import torch
from safetensors.torch import save_file
from torch import nn

import hookparallel as hp
from tests.checkpoint.files import write_gguf
from tests.support.models import Toy, sample, save
from tests.support.rig import A, B, allocated, assert_same, places, reference, snapshot, to, vgpu, weight_bytes

MIXED = {"": A, "blocks.1": B, "blocks.2": {"store": "cpu"}, "blocks.3-5": {"store": "disk"}}
ON_DISK = {"": {"compute": A, "store": "disk"}}
FP8 = torch.ones(64, 32).to(torch.float8_e4m3fn)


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


def write_pickle(state, path, **options):
    torch.save(state, path, **options)
    return path


def write_one_storage(state, folder):
    """As a trainer's flat buffer is saved."""
    flat = torch.cat([value.flatten() for value in state.values()]).split([value.numel() for value in state.values()])
    return write_pickle({key: part.view(state[key].shape) for key, part in zip(state, flat)}, folder / "flat.pth")


def write_beside(state, folder):
    first = next(iter(state))
    write_file({first: state.pop(first)}, folder / "more.safetensors")
    return write_file(state, folder / "model.safetensors").parent


FORMS = {
    "bin in a folder": lambda state, folder: write_pickle(state, folder / "pytorch_model.bin").parent,
    "a trainer's file": lambda state, folder: write_pickle({"epoch": 3, "state_dict": state}, folder / "last.CKPT"),
    "views of one storage": write_one_storage,
    "gguf": lambda state, folder: write_gguf(state, folder / "model.gguf"),
    "the usual name, and more beside it": write_beside,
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
        (lambda state: state.update(upbias2=state.pop("blocks.2.up.bias")), "nearest name in it is 'upbias2'"),
        (
            lambda state: state.update({"blocks.2.up.weight": FP8, "blocks.2.up.weight_scale_inv": torch.ones(())}),
            "quantization scales 'blocks.2.up.weight_scale_inv'",
        ),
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


@pytest.mark.parametrize("like_windows", [False, True])
@pytest.mark.parametrize("cores", [1, 2, 3, 8])
def test_reads_that_threads_share_give_the_same_bytes(cores, like_windows, tmp_path, monkeypatch):
    monkeypatch.setattr("hookparallel.checkpoint.file._SMALLEST_SHARE", 100)
    monkeypatch.setattr("hookparallel.checkpoint.file._READERS", cores)
    monkeypatch.setattr("hookparallel.memory.moves._MOST_UNREAD", 10_000)
    if like_windows:
        monkeypatch.delattr("os.preadv", raising=False)
    model, x = Toy(), sample()
    expected, path = reference(model, x), save(model, tmp_path / "model.safetensors")
    hp.install(model.to("meta"), {"": A, "blocks.1-3": {"store": "disk"}, "blocks.4-5": {"store": "cpu"}}, weights=path)
    assert_same(model(x).detach(), expected)


def write_repacked(state, path):
    with zipfile.ZipFile(write_pickle(state, path.with_name("first.pt"))) as old, zipfile.ZipFile(path, "w") as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))
    return path


@pytest.mark.parametrize(
    "write",
    [
        pytest.param(
            lambda state, path: write_pickle(state, path, _use_new_zipfile_serialization=False),
            marks=pytest.mark.xfail(torch.__version__ >= "2.15", reason="torch 2.16 refuses the old format"),
        ),
        lambda state, path: write_pickle({key: value.t().contiguous().t() for key, value in state.items()}, path),
        write_repacked,
    ],
    ids=["old format", "transposed", "packed again"],
)
def test_what_a_file_does_not_hold_as_it_is_used_rests_in_ram(write, tmp_path, events):
    source, model, x = Toy(), empty(), sample()
    with hp.install(model, ON_DISK, weights=write(source.state_dict(), tmp_path / "model.pt"), on_event=events):
        assert_same(model(x).detach(), reference(source, x))
    assert_same(model.state_dict(), source.state_dict(), exact=True)
    assert events.warnings == ["converted_in_ram"] and events.named("weights_converted")


def test_surplus_keys_are_named(tmp_path, events):
    state = {**Toy().state_dict(), "extra": torch.ones(1)}
    hp.install(empty(), MIXED, weights=write_file(state, tmp_path / "m.safetensors"), on_event=events, strict=True)
    assert [event["keys"] for event in events.named("keys_unused")] == [["extra"]]


@pytest.mark.parametrize(
    "rename",
    [
        {"old.": "blocks.", "up.": "down.", "down.": "up.", "own.": "never.", "1": "1"},
        lambda key: ".".join({"old": "blocks", "up": "down", "down": "up"}.get(part, part) for part in key.split(".")),
    ],
)
def test_rename(rename, tmp_path):
    source, model = Toy(), empty()
    swapped = {"blocks": "old", "up": "down", "down": "up"}
    state = {".".join(swapped.get(p, p) for p in key.split(".")): value for key, value in source.state_dict().items()}
    hp.install(model, MIXED, weights=write_file(state, tmp_path / "m.safetensors"), rename=rename, strict=True)
    assert_same(to("cpu", dict(model.state_dict())), dict(source.state_dict()), exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": lambda key: "same"}, "turns both"),
        ({"rename": 3}, "Give a function"),
        ({"dtype": torch.int8}, "Give torch.bfloat16"),
        ({"variant": "bf16"}, "no variant 'bf16'.*choose from: fp16"),
        ({"variant": "fp16", "weights": None}, "how to read weights="),
    ],
)
def test_options_that_cannot_be_followed(options, message, tmp_path):
    for name in ("model.safetensors", "model.fp16.safetensors"):
        save(Toy(), tmp_path / name)
    with pytest.raises(hp.HookParallelError, match=message):
        hp.install(empty(), MIXED, **{"weights": tmp_path, **options})


@pytest.mark.parametrize(("declared", "dtype"), [(torch.bfloat16, None), (torch.float32, "bf16")])
def test_a_wider_file_is_cast_and_the_plan_agrees(declared, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("hookparallel.checkpoint.file.CHUNK", 1024)
    source, model, x = Toy(), empty().to(declared), sample().bfloat16()
    options = {"weights": save(source, tmp_path / "model.safetensors"), "dtype": dtype, "strict": True}
    request = hp.Offload(A, {A: weight_bytes(source) // 3, "cpu": "*", "disk": "*"})
    planned = hp.plan(model, request, **options)
    assert {each.dtype for each in model.parameters()} == {declared} and places(model) == {"meta"}
    assert hp.install(model, request, **options).placement.rows == planned.rows
    assert_same(model(x).detach(), reference(source.bfloat16(), x))


def test_cast_weights_that_exceed_the_budget_of_ram_are_refused_with_the_reason(tmp_path):
    size, path = weight_bytes(Toy()), save(Toy(), tmp_path / "model.safetensors")
    with pytest.raises(hp.DoesNotFit, match="cannot stream from disk"):
        hp.install(empty(), hp.Offload(A, {A: size // 5, "cpu": size // 8, "disk": "*"}), weights=path, dtype="bf16")


def tied():
    model = empty()
    model.blocks[4].up.weight = model.blocks[0].up.weight
    return model


def test_tied_weights_that_differ_in_the_file_are_untied(tmp_path, events):
    source, model, x = Toy(), tied(), sample()
    hp.install(model, MIXED, weights=save(source, tmp_path / "model.safetensors"), on_event=events)
    assert_same(model(x).detach(), reference(source, x))
    assert events.named("untied")[0]["block"] == "blocks.4.up.weight"


def test_a_plan_and_a_failed_load_leave_the_ties(tmp_path):
    model, path = tied(), save(Toy(), tmp_path / "model.safetensors")
    hp.plan(model, MIXED, weights=path)
    with pytest.raises(hp.DoesNotFit):
        hp.install(model, hp.Offload(A, {A: 1}), weights=path)

    def fail(event):
        if event["event"] == "installed":
            raise KeyError

    with pytest.raises(KeyError):
        hp.install(model, MIXED, weights=path, on_event=fail)
    assert model.blocks[4].up.weight is model.blocks[0].up.weight and places(model) == {"meta"}


def test_weights_that_share_bytes_in_the_file_do_not_share_edits(tmp_path):
    state, model = Toy().state_dict(), empty()
    state["blocks.4.up.weight"] = state["blocks.3.up.weight"]
    hp.install(model, ON_DISK, weights=write_pickle(state, tmp_path / "model.pt"))
    model.blocks[3].up.weight.data.zero_()
    assert torch.equal(model.blocks[4].up.weight.data, state["blocks.4.up.weight"])


def test_windows_maps_only_the_stretches_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr("hookparallel.checkpoint.file._WINDOW", mmap.ALLOCATIONGRANULARITY)
    source, model = Toy(), empty()
    path = save(source, tmp_path / "model.safetensors")
    hp.install(model, {"": A, "blocks.2": {"store": "disk"}}, weights=path)
    assert_same(to("cpu", dict(model.state_dict())), dict(source.state_dict()), exact=True)
    if sys.platform == "linux":
        mapped = sum(each.size for each in psutil.Process().memory_maps() if each.path == str(path))
        assert 0 < mapped < path.stat().st_size / 2


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_a_file_larger_than_ram_and_swap(tmp_path):
    side = 8192
    count, nbytes = (psutil.virtual_memory().total + psutil.swap_memory().total) // (4 * side**2) + 4, 4 * side**2
    entries = {
        f"{i}.weight": {"dtype": "F32", "shape": [side, side], "data_offsets": [i * nbytes, (i + 1) * nbytes]}
        for i in range(count)
    }
    header, path = json.dumps(entries).encode().ljust(1 << 20), tmp_path / "large.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + count * nbytes)
    model = nn.Sequential(*(nn.Linear(side, side, bias=False, device="meta") for _ in range(count)))
    with hp.install(model, {"": {"compute": "cpu", "store": "disk"}}, weights=path) as installation:
        assert installation.report()["devices"]["disk"]["weight_bytes"] == count * nbytes
        assert model[-1].weight[-1].sum() == 0
    path.unlink()


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def endless_list(data):
    """Its one field claims a list of 2**62 bytes."""
    field = struct.pack("<Q", 1) + b"a" + struct.pack("<IIQ", 9, 0, 1 << 62)
    return data[:8] + struct.pack("<QQ", 0, 1) + field + bytes(64)


SPOILS = {
    "truncated": lambda data: data[: len(data) * 2 // 3],
    "header only": lambda data: data[:50],
    "empty": lambda data: b"",
    "a web page": lambda data: b"<!DOCTYPE html><html>Not found</html>",
    "another format": lambda data: safetensors.torch.save({"a": torch.ones(64)}),
    "huge counts": lambda data: data[:8] + b"\xff" * 16 + data[24:] if data[:4] == b"GGUF" else data[:-22],
    "endless list": endless_list,
    "code": lambda data: pickle.dumps(Planted(), protocol=2),
}


@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize(("name", "write"), [("model.gguf", write_gguf), ("model.bin", write_pickle)])
def test_a_bad_file_of_each_format(name, write, spoil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, path = Toy(), write(Toy().state_dict(), tmp_path / name)
    path.write_bytes(SPOILS[spoil](path.read_bytes()))
    before = snapshot(model)
    with pytest.raises(hp.HookParallelError, match=r"truncated, corrupt|could run any code"):
        hp.install(model, MIXED, weights=path)
    assert snapshot(model) == before and os.listdir() == [name]


def test_code_in_an_archive_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hp.HookParallelError, match="could run any code"):
        hp.install(empty(), MIXED, weights=write_pickle({**Toy().state_dict(), "a": Planted()}, tmp_path / "model.pt"))
    assert os.listdir() == ["model.pt"]


def test_gguf_blocks_stay_packed_in_layers_that_hold_bytes_and_are_unpacked_for_others(tmp_path, events):
    import gguf

    source, model, kind = Toy(), empty(), gguf.GGMLQuantizationType.Q8_0
    path = write_gguf(source.state_dict(), tmp_path / "model.gguf", kind)
    blocks = [gguf.quantize(block.up.weight.detach().numpy(), kind) for block in source.blocks]
    model.blocks[3].up.weight = nn.Parameter(torch.empty(blocks[3].shape, dtype=torch.uint8, device="meta"), False)
    hp.install(model, MIXED, weights=path, on_event=events)
    assert model.blocks[3].up.weight.tolist() == blocks[3].tolist()
    assert model.blocks[0].up.weight.tolist() == gguf.dequantize(blocks[0], kind).tolist()
    assert events.named("dequantized")[0]["count"] == 11


def gguf_list(name, kind, count):
    return struct.pack("<Q", len(name)) + name + struct.pack("<IIQ", 9, kind, count)


@pytest.mark.parametrize(
    ("tensors", "fields", "start", "limit"),
    [
        (1 << 60, 0, b"", "32,768 tensors"),
        (0, 1 << 60, b"", "32,768 fields"),
        (0, 1, gguf_list(b"a", 0, 8_000_000), "4,000,000 items"),
        (0, 1, gguf_list(b"a", 8, 8_000_000), "4,000,000 items"),
        (0, 2, gguf_list(b"a", 0, 3_000_000) + bytes(3_000_000) + gguf_list(b"b", 0, 3_000_000), "4,000,000 items"),
        (0, 1, gguf_list(b"a", 9, 3_000_000), "32,768 fields"),
        (0, 1, struct.pack("<Q", 70 << 20), "67,108,864 bytes"),
    ],
    ids=["tensors", "fields", "numbers", "texts", "two lists", "lists in a list", "a long name"],
)
@pytest.mark.timeout(8)
def test_a_gguf_header_beyond_the_limits_is_refused_at_once(tensors, fields, start, limit, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, tensors, fields) + start)
    os.truncate(path, 80 << 20)
    with pytest.raises(hp.HookParallelError, match=f"over {limit}"):
        hp.install(empty(), MIXED, weights=path)


def test_a_gguf_file_with_a_large_vocabulary(tmp_path):
    def describe(writer):
        writer.add_token_list([str(number) for number in range(300_000)])
        writer.add_token_scores([0.5] * 300_000)
        writer.add_array("nested", [[1, 2], [3]])

    source, model = Toy(), empty()
    hp.install(model, "cpu", weights=write_gguf(source.state_dict(), tmp_path / "model.gguf", describe=describe))
    assert_same(model.state_dict(), source.state_dict(), exact=True)


VIEWS = {
    "flat": lambda weight: weight.view(-1),
    "flat and detached": lambda weight: weight.detach().view(-1),
    "transposed": lambda weight: weight.t(),
    "rows": lambda weight: weight.data[3:9],
    "data": lambda weight: weight.data,
    "in a list": lambda weight: list(weight.detach().view(2, -1, 32)),
}


@pytest.mark.parametrize("persistent", [False, True])
def test_a_view_in_a_buffer_needs_no_key(persistent, tmp_path):
    source, model = Toy(), empty()
    model.register_buffer("flat", model.blocks[3].up.weight.detach().view(-1), persistent)
    hp.install(model, "cpu", weights=save(source, tmp_path / "model.safetensors"))
    assert torch.equal(model.flat, source.blocks[3].up.weight.flatten())


def test_weights_that_are_parts_of_an_attribute_are_refused_with_the_reason(tmp_path):
    model = empty()
    model.fused = torch.empty(2, 64, 32, device="meta")
    for block, part in zip(model.blocks, model.fused):
        block.up.weight = nn.Parameter(part)
    with pytest.raises(hp.HookParallelError, match=r"share memory.*load_state_dict"):
        hp.install(model, "cpu", weights=save(Toy(), tmp_path / "model.safetensors"))


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("holder", ["blocks.3.up", "blocks.3", ""])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_the_model_keeps_shows_the_loaded_weight(view, holder, device, tmp_path):
    source, x = Toy(), sample()
    with torch.device(device):
        model = Toy()
    model.get_submodule(holder).kept = VIEWS[view](model.blocks[3].up.weight)
    with hp.install(model, MIXED, weights=save(source, tmp_path / "model.safetensors"), strict=True), torch.no_grad():
        assert_same(model(x), reference(source, x))
    with torch.no_grad():
        for each in (model, source):
            each.blocks[3].up.weight.add_(1)
        assert_same(model.get_submodule(holder).kept, VIEWS[view](source.blocks[3].up.weight), exact=True)
