"""What CUDA, Windows, containers and other makers' cards do, and the library must cope with."""

import mmap
import threading
import types

import psutil
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import hookparallel as hp
from hookparallel.devices import backend
from hookparallel.devices.timeline import Timeline
from hookparallel.devices.transfer import TransferEngine
from hookparallel.events import Events
from hookparallel.sharding.mesh import Message, ProcessMesh
from hookparallel.utils import torch_compat
from tests.support import layers, models
from tests.support.models import Block, Toy, place, sample
from tests.support.rig import A, B, allocated, assert_same, places, reference, to, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]
ONE_CARD = hp.Auto({A: "*", "cpu": "*"})


class Attending(Block):
    def forward(self, x):
        heads = self.norm(x).unflatten(-1, (4, -1)).transpose(1, 2)
        return super().forward(
            x + functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        )


SPLITS = {
    "batch": hp.Replicate({A: 1, B: 1}),
    "tokens": hp.SequenceParallel({A: 1, B: 1}, plan=hp.TokenPlan((hp.TokenBlocks("blocks", "", ("x",)),))),
}


@pytest.mark.parametrize("split", SPLITS)
def test_a_kernel_that_ignores_the_current_stream_does_not_race(split):
    model, x = Toy(Attending), torch.randn(2, 6, 32).to(A)
    for block in model.blocks:
        block.up.register_forward_hook(lambda _, args, y: vgpu.on_default_stream(torch.tanh)(y))
    expected = reference(model, x)
    hp.install(model, SPLITS[split], strict=True)
    assert_same([model(x), model(x)], [expected] * 2, exact=False)


@pytest.mark.parametrize("switch", [lambda: sdpa_kernel(SDPBackend.MATH), lambda: FlopCounterMode(display=False)])
def test_ranks_that_switch_torchs_settings_out_of_step_leave_them_as_they_were(switch):
    turns = [threading.Event() for _ in range(3)]

    def out_of_step(model, x):
        first = str(x.device) == A
        assert first or turns[0].wait(10)
        with switch():
            turns[0 if first else 1].set()
            assert turns[1 if first else 2].wait(10)
        turns[2].set()
        return model.blocks[0](x)

    model, before = Toy(count=1, body=out_of_step), torch_compat.shared_settings()
    hp.install(model, hp.Replicate({A: 1, B: 1}, per_row=["x"]))
    model.body = None
    model(sample())  # in which they take turns
    model.body = out_of_step
    model(sample())
    assert torch_compat.shared_settings() == before


def test_freed_pinned_memory_does_not_add_up_over_many_plans():
    model = Toy(count=24)
    allocated(collect=True)
    backend.release_pinned_cache()
    cap = weight_bytes(model) // 2
    with vgpu.measure() as before:
        pass
    with vgpu.measure() as reading:
        for part in (0.9, 0.3, 0.7, 0.2, 0.8, 0.45, 0.6):
            hp.install(model, hp.Offload(A, {A: int(part * weight_bytes(model)), "cpu": "*"}), pin=cap)
    assert cap / 2 < reading.pinned_peak - before.pinned_peak <= cap


def test_a_stall_at_a_kernels_first_launch_does_not_spoil_the_speed():
    def predicted(stall):
        vgpu.configure(vgpu.Card(1e9, 1e11, launch=1e-5, first_launch=stall))
        return hp.plan(Toy(), ONE_CARD).prediction.seconds

    assert predicted(0.04) < 3 * predicted(0.0)


@pytest.fixture
def windows(monkeypatch):
    """Gives the first card so many bytes, of which other programs hold ``hidden``."""

    def configure(memory, hidden=0):
        monkeypatch.setattr(backend, "PAGES_OUT", True)
        monkeypatch.setattr(backend, "_PAGING_MARGIN", int(0.08 * memory))
        vgpu.configure(vgpu.Card(allocated(collect=True)[0] + memory, spills=True, hidden=hidden))
        monkeypatch.setattr("hookparallel.placement.machine.MAX_WORKING_ROOM", int(0.15 * memory))
        ask = backend.untaken_memory  # what other tests have left on the card must not count as its size
        monkeypatch.setattr(backend, "untaken_memory", lambda card: (ask(card)[0], int(memory)))

    return configure


def make_hungry(module, nbytes):
    module.register_forward_hook(lambda _, args, y: y + y.new_zeros(int(nbytes) // 4)[0])


@pytest.mark.parametrize("request_", [ONE_CARD, hp.Offload(A, {A: "*", "cpu": "*"})], ids=["auto", "offload"])
@pytest.mark.parametrize(("hidden", "hunger"), [(0.3, 0), (0, 0.5), (0.2, 0.4)])
def test_where_a_full_card_spills_weights_make_room_all_the_same(request_, hidden, hunger, windows):
    model, x = Toy(count=24), sample(1)
    memory = 1.1 * weight_bytes(model)
    make_hungry(model.blocks[5], 4 + hunger * memory)
    expected = reference(model, x)
    windows(memory, hidden * memory)
    hp.install(model, request_)
    with vgpu.measure() as first:
        assert_same(model(x), expected)
    with vgpu.measure() as later:
        assert_same([model(x), model(x)], [expected] * 2)
    assert first.spilled_kernels < 4 and not later.spilled_kernels


def test_where_a_full_card_spills_a_known_call_that_takes_more_gets_room_too(windows):
    model, x, hunger = Toy(count=24), sample(1), [0.1]
    memory = 1.1 * weight_bytes(model)
    model.blocks[5].register_forward_hook(lambda _, args, y: y + y.new_zeros(int(hunger[0] * memory) // 4)[0])
    expected = reference(model, x)
    windows(memory)
    hp.install(model, ONE_CARD)
    for _ in range(5):
        model(x)
    hunger[0] = 0.5
    with vgpu.measure() as reading:
        assert_same(model(x), expected)
    assert not reading.spilled_kernels


def test_a_spill_that_cannot_be_helped_is_reported(windows, events):
    model = Toy()
    make_hungry(model.blocks[2], weight_bytes(model))
    windows(1.5 * weight_bytes(model))
    hp.install(model, A, on_event=events)
    model(sample())
    assert events.named("memory_spilled")[0]["nbytes"] > 0.5 * weight_bytes(model)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": 900, "pod/memory.current": 500}),
        ("0::/", {"memory.max": 900, "memory.current": 500}),
        ("4:memory:/docker/hidden", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 500}),
    ],
)
def test_ram_is_the_containers_limit(membership, files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
        (tmp_path / name).with_name("memory.stat").write_text("inactive_file 100\ntotal_inactive_file 100\n")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    monkeypatch.setattr(backend, "CGROUPS", tmp_path)
    monkeypatch.setattr(backend, "MEMBERSHIP", tmp_path / "cgroup")
    assert backend.memory(backend.CPU) == (500, 900)
    with pytest.raises(hp.DoesNotFit):
        hp.install(Toy().to(A), hp.Offload(A, {A: 40_000, "cpu": "*"}))


def test_a_card_that_cannot_say_what_is_free_still_works():
    model, x = Toy(), sample()
    expected = reference(model, x)
    vgpu.configure(vgpu.Card(reports_free=False), vgpu.Card(reports_free=False))
    hp.install(model, "auto")
    assert_same(model(x), expected, exact=False)


@pytest.mark.parametrize("mode", ["ram", "disk"])
def test_a_card_like_a_macs_needs_no_streams_pinning_or_accelerator_cache(mode, tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("Allocator for mps is not a DeviceAllocator")

    model, x = Toy(), sample()
    expected = reference(model, x)
    monkeypatch.setattr(torch.accelerator, "empty_cache", fail, raising=False)
    monkeypatch.setattr(backend, "has_streams", lambda device: False)
    monkeypatch.setattr(backend, "side_stream", lambda device, purpose: None)
    with vgpu.measure() as before:
        pass
    with vgpu.measure() as reading, place(mode, model, tmp_path):
        assert_same(model(x), expected)
    assert reading.pinned_peak == before.pinned_peak


@pytest.mark.parametrize(("transport", "arguments"), [("nccl", 0), ("gloo", 1)])
def test_nccl_is_waited_for_without_holding_up_the_host(transport, arguments, monkeypatch):
    waits = []
    work = types.SimpleNamespace(wait=lambda *given: waits.append(given))
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: transport)
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda *given, async_op: work)
    group, cpu = types.SimpleNamespace(rank=lambda: 0, size=lambda: 2), torch.device("cpu")
    mesh = ProcessMesh(group, 5, cpu, 1, TransferEngine(Events(), {}), Timeline())
    mesh.send([Message(torch.ones(4), 0, 1, (4,), torch.float32)], cpu)()
    assert list(map(len, waits)) == [arguments]


def test_auto_prefers_the_card_that_has_the_units_for_fp8():
    model = layers.build("kitchen fp8")
    vgpu.configure(vgpu.Card(flops=1.2e9, capability=(8, 6)), vgpu.Card(flops=1e9, capability=(8, 9)))
    assert hp.plan(model, hp.Auto({A: "*", B: "*"})).devices == [B]


def test_capture_in_a_cuda_graph_is_refused_unless_the_model_is_resident(monkeypatch):
    model, x = Toy(), sample()
    expected = reference(model, x)
    place("ram", model)
    monkeypatch.setattr(torch.vgpu, "is_current_stream_capturing", lambda: True)
    with pytest.raises(hp.HookParallelError, match="disable_compile=True"):
        model(x)
    hp.install(model, A)
    assert_same(model(x), expected)


@pytest.mark.parametrize("mode", ["pipeline", "ram"])
def test_generating_with_a_static_cache_which_transformers_compiles(mode):
    from transformers import CompileConfig

    def generate(**options):
        return model.generate(
            **to(A, given), max_new_tokens=4, do_sample=False, cache_implementation="static", **options
        )

    model, given = models.llama()
    with hp.install(model, A):
        expected = generate()
    vars(model).pop("_cache", None)
    config = CompileConfig(backend="eager", mode=None)
    config._compile_all_devices = True
    place(mode, model)
    assert_same(generate(compile_config=config), expected)


def test_on_windows_a_card_is_not_judged_by_the_memory_of_one_in_another_slot(monkeypatch):
    first, second, used = Toy(count=24), Toy(count=6), torch.vgpu.device_memory_used
    monkeypatch.setattr(backend, "PAGES_OUT", True)
    monkeypatch.setattr(torch.vgpu, "device_memory_used", lambda card: used(card.index ^ 1))
    taken, size = allocated(collect=True), weight_bytes(first)
    vgpu.configure(vgpu.Card(taken[0] + 2 * size, spills=True), vgpu.Card(taken[1] + size, spills=True))
    hp.install(first, A)
    hp.install(second, hp.Offload(B, {B: "*", "cpu": "*"}))
    assert places(second) == {B}


FULL_CARD = [
    getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
]


@torch.library.custom_op("tests::take_from_the_driver", mutates_args=())
def take_from_the_driver(x: torch.Tensor, nbytes: int, failure: int) -> torch.Tensor:
    if torch.vgpu.mem_get_info(x.device)[0] < nbytes:
        raise type(FULL_CARD[failure])(*FULL_CARD[failure].args)
    return x.clone()


@pytest.mark.parametrize("failure", range(len(FULL_CARD)))
def test_weights_give_way_however_the_card_says_that_it_is_full(failure, cards):
    model, x = Toy(count=24), sample(1)
    model.blocks[3].up.register_forward_hook(lambda _, args, y: take_from_the_driver(y, 200_000, failure))
    expected = reference(model, x)
    cards(400_000)
    hp.install(model, ONE_CARD)
    assert_same(model(x), expected)


def test_a_job_is_held_once_where_the_card_is_ram(monkeypatch):
    properties = types.SimpleNamespace(total_memory=10**9, is_integrated=True)
    monkeypatch.setattr(torch.vgpu, "get_device_properties", lambda card: properties)
    job, x = {"encoder": Toy(), "denoiser": Toy(count=12)}, sample()
    installation = hp.install(job, ONE_CARD)
    for model in [*job.values()] * 3:
        model(x)
    held = sum(row["weight_bytes"] + row["buffer_bytes"] for row in installation.report()["devices"].values())
    assert held == sum(map(weight_bytes, job.values()))


def test_weights_in_a_file_over_4_gib_are_found_though_psutil_keeps_32_bits_of_its_size(tmp_path, monkeypatch):
    def as_on_windows(process, grouped):
        for found in listed(process, grouped=grouped):
            start, end = (int(text, 16) for text in found.addr.split("-"))
            yield types.SimpleNamespace(addr=hex(start), perms="wc", path=found.path, rss=(end - start) % 2**32)

    model, x, offset, listed = Toy(), sample(), 2 << 30, psutil.Process.memory_maps
    expected = reference(model, x)
    with (tmp_path / "sparse.bin").open("w+b") as file:
        file.truncate(5 << 30)
        mapping = mmap.mmap(file.fileno(), 0)
    for weight in model.parameters():
        mapped = torch.frombuffer(mapping, dtype=weight.dtype, count=weight.numel(), offset=offset)
        weight.data = mapped.view(weight.shape).copy_(weight)
        offset += weight.nbytes
    monkeypatch.setattr(psutil.Process, "memory_maps", as_on_windows)
    hp.install(model, {"": {"compute": A, "store": "disk"}})
    assert_same(model(x), expected)
