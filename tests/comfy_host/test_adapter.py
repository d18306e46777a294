"""The adapter's own logic and the nodes, against a small stand-in for ComfyUI, so that they are tested without one."""

import contextlib
import copy
import json
import operator
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from hookparallel.comfy import nodes, place, report
from hookparallel.comfy.arguments import ComfyBatchSpec
from hookparallel.comfy.attention import AttentionOverride
from tests.support.models import WIDTH, Block, Toy, sample
from tests.support.rig import A, B, assert_same, places, reference, vgpu, weight_bytes

PACK = Path(__file__).parents[2] / "comfyui_pack"


class Patcher:
    """The part of ModelPatcher's contract that the adapter relies on. A patch is a factor for a weight."""

    offload_device, load_device = torch.device("cpu"), torch.device(A)
    force_cast_weights, forced_hooks, patches_uuid = False, None, 0

    def __init__(self, network):
        self.model = nn.ModuleDict({"diffusion_model": network})
        self.patches, self.backup, self.attachments, self.wrappers = {}, {}, {}, {}
        self.object_patches, self.weight_wrapper_patches, self.injections, self.hook_backup = {}, {}, {}, {}

    def clone(self):
        twin = copy.copy(self)
        twin.patches, twin.attachments, twin.wrappers = dict(self.patches), dict(self.attachments), dict(self.wrappers)
        return twin

    def patch_weight_to_device(self, key, device_to):
        layer = self.model.get_submodule(key.removesuffix(".weight"))
        self.backup[key] = types.SimpleNamespace(weight=layer.weight)
        layer.weight = nn.Parameter(layer.weight.to(device_to) * self.patches[key])

    def unpatch_model(self, device_to=None, unpatch_weights=True):
        if unpatch_weights:
            for key in list(self.backup):
                owner, _, name = key.rpartition(".")
                setattr(operator.attrgetter(owner)(self.model), name, self.backup[key].weight)
            self.backup.clear()

    def detach(self, unpatch_all=True):
        self.unpatch_model(self.offload_device, unpatch_all)

    def run(self, x):
        def executor(x):
            return self.model.diffusion_model(x)

        executor.class_obj = self.model
        self.model_patches_models()
        self.detach(False)
        self.partially_load(self.load_device, 1e32)
        with torch.no_grad():
            return self.wrappers["apply_model"](executor, x)

    def model_size(self):
        return weight_bytes(self.model)

    def get_attachment(self, key):
        return self.attachments.get(key)

    def set_attachments(self, key, value):
        self.attachments[key] = value

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind] = wrapper

    def use_ejected(self, **options):
        return contextlib.nullcontext()

    def _nothing(self, *args, **kwargs):
        return []

    remove_wrappers_with_key = partially_load = partially_unload = model_patches_models = _nothing
    patch_hooks = apply_hooks = patch_model = get_additional_models_with_key = get_all_callbacks = _nothing


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """What ComfyUI's memory manager was asked to do."""
    calls = []
    management = types.SimpleNamespace(
        free_memory=lambda nbytes, device: calls.append((str(device), nbytes)),
        minimum_inference_memory=lambda: 0,
        unload_all_models=lambda: calls.append("models"),
        soft_empty_cache=lambda: calls.append("cache"),
    )
    monkeypatch.setitem(sys.modules, "comfy", types.SimpleNamespace(model_management=management))
    monkeypatch.setitem(sys.modules, "comfy.model_management", management)
    monkeypatch.setitem(sys.modules, "comfy.model_patcher", types.SimpleNamespace())
    return calls


def test_a_placement_lasts_from_load_to_unload(events):
    network, x = Toy(), sample()
    expected, stock = reference(network, x), Patcher(network)
    patcher = place(stock, hp.Pipeline({A: 1, B: 1}), on_event=events)
    assert places(network) == {"cpu"} and report(patcher) is None and type(stock) is Patcher
    for _ in range(3):
        assert_same(patcher.run(x), expected)
        patcher.clone().detach(False)  # as when a clone is collected
        assert places(network) == {A, B}
    assert len(events.named("installed")) == 1
    assert patcher.loaded_size() == patcher.model_size() == stock.model_size() // 2
    assert 1000 <= patcher.partially_unload(patcher.offload_device, 1000) < stock.model_size() // 4
    patcher.model_patches_models()  # as the server asks of every cached output
    patcher.detach(False)  # as when a stock sibling is loaded, which then finds other patches than its own
    stock.unpatch_model(unpatch_weights=stock.model.current_weight_patches_uuid != stock.patches_uuid)
    assert places(network) == {"cpu"} and hp.installation_of(network) is None and patcher.loaded_size() == 0
    assert report(patcher)["calls"] == 3


def test_patches_after_the_node_are_baked_and_undone():
    network, x = Toy(), sample()
    edited = copy.deepcopy(network)
    edited.blocks[4].up.weight.data *= 2
    expected = reference(network, x), reference(edited, x)
    patcher = place(Patcher(network), hp.Pipeline({A: 1, B: 1}))
    patched = patcher.clone()
    patched.patches, patched.patches_uuid = {"diffusion_model.blocks.4.up.weight": 2}, 1
    for turn in (0, 1, 0):
        assert_same([patcher, patched][turn].run(x), expected[turn])


@pytest.mark.cards(2)
def test_cancel_is_cleaned_up_at_once():
    class Cancel(BaseException):
        pass

    class Cancelled(Block):
        def forward(self, x):
            raise Cancel

    network = Toy()
    network.blocks[5] = Cancelled()
    with pytest.raises(Cancel):
        place(Patcher(network), hp.Pipeline({A: 1, B: 1})).run(sample())
    assert torch.accelerator.current_device_index() == 0


def test_refusals_name_the_fix(events):
    stock = Patcher(Toy())
    with pytest.raises(hp.HookParallelError, match="--cuda-device 0,1"):
        place(stock, hp.Pipeline({A: 1, A.replace(":0", ":99"): 1}))
    with pytest.raises(hp.HookParallelError, match=r"lacks .*partially_load.* not supported"):
        place(Toy(), A)
    stock.is_dynamic = lambda: True
    assert place(stock, A, on_event=events).get_attachment("hookparallel") is None
    assert "--disable-dynamic-vram" in events.named("dynamic_vram_kept")[0]["message"]
    with pytest.raises(hp.HookParallelError, match="--disable-dynamic-vram"):
        place(stock, A, strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "model.safetensors"},
        {"dtype": torch.bfloat16},
        {"variant": "fp16"},
        {"rename": {"a.": "b."}},
        {"prefix": "model."},
        {"remedies": {}},
        {"dtype": torch.bfloat16, "variant": "fp16"},
    ],
    ids=" and ".join,
)
def test_options_that_do_not_apply_are_refused_at_once_by_name(options):
    with pytest.raises(hp.HookParallelError, match=f"no option {', '.join(map(repr, options))}. It takes"):
        place(Patcher(Toy()), A, **options)


def test_every_other_option_is_taken(events, tmp_path):
    network, x = Toy(), sample()
    expected, log = reference(network, x), tmp_path / "events.jsonl"
    switches = dict.fromkeys(["strict", "widen_fp8", "safe_attention", "send_home"], True)
    patcher = place(Patcher(network), A, on_event=events, log=log, extras={"a": 1}, pin=False, reserve=0, **switches)
    assert_same(patcher.run(x), expected)
    assert events.named("installed") and "installed" in log.read_text()


@pytest.mark.parametrize(
    ("rows", "conds", "sigmas"),
    [((0, 3), [1], [0, 1, 2]), ((3, 6), [0], [0, 1, 2]), ((4, 6), [0], [1, 2]), ((0, 4), [1, 1, 1, 0], [0])],
)
def test_a_share_describes_its_own_rows(rows, conds, sigmas):
    options = {"cond_or_uncond": [1, 0], "uuids": [1, 0], "sigmas": torch.arange(3), "sample_sigmas": torch.ones(6)}
    arguments = {"x": torch.arange(6), "control": {"input": [torch.arange(6), None]}, "transformer_options": options}
    host = ComfyBatchSpec(["x", "control"], is_patched=False)
    shard = host.shard(arguments, host.cuts(arguments, host.batch(arguments)), slice(*rows), 6)
    described = shard["transformer_options"]
    assert shard["x"].tolist() == shard["control"]["input"][0].tolist() == [*range(*rows)]
    assert described["cond_or_uncond"] == described["uuids"] == conds and described["sigmas"].tolist() == sigmas
    assert len(described["sample_sigmas"]) == 6 and options["cond_or_uncond"] == [1, 0]


def test_the_attention_override_exchanges_for_any_kernel():
    def kernel(q, k, v, heads, mask=None, skip_reshape=False, skip_output_reshape=False):
        q, k, v = (t if skip_reshape else t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
        result = (q @ k.mT).softmax(-1) @ v
        return result if skip_output_reshape else result.transpose(1, 2).flatten(2)

    kernel.__module__ = "comfy.ldm.modules.attention"

    class Attending(Block):
        def forward(self, x):
            return super().forward(x + AttentionOverride(None)(kernel, *[functional.normalize(x, dim=-1)] * 3, heads=4))

    network, x = Toy(Attending), torch.randn(1, 7, WIDTH).to(A)
    expected, plan = reference(network, x), hp.TokenPlan((hp.TokenBlocks("blocks", "", ("x",)),), "caller")
    patcher = place(Patcher(network), hp.SequenceParallel({A: 1, B: 1}, plan=plan), strict=True)
    assert_same(patcher.run(x), expected, exact=False)


@pytest.mark.cards(2)
@pytest.mark.parametrize(
    ("node", "inputs", "mode"),
    [
        (nodes.Place, {"mode": "pipeline"}, "pipeline"),
        (nodes.Place, {"mode": "batch split"}, "batch split"),
        (nodes.ApplyChain, {}, "batch split"),
        (nodes.ApplyChain, {"workload_split": False}, "pipeline"),
    ],
)
def test_nodes_follow_a_chain(node, inputs, mode):
    (chain,) = nodes.Device().run(B, 50, *nodes.Device().run(A, 50))
    assert chain == [{"device": name, "percentage": 50.0, "weight": 0.5} for name in (A, B)]
    assert nodes.DeviceList().run(device_1=A, pct_1=50, device_2=B, pct_2=50, device_3="cpu", pct_3=0) == (chain,)
    network, x = Toy(), sample()
    expected = reference(network, x)
    (patcher,) = node().run(model=Patcher(network), device_chain=chain, **inputs)
    assert_same(patcher.run(x), expected, exact=False)
    assert mode in nodes.ShowReport().run(patcher, None)["result"][0]


@pytest.mark.cards(2)
@pytest.mark.parametrize(("expert", "share"), [("", 0.25), (" ", 0.25), (f"{A},50%;{B},50%", 0.5)])
def test_the_donor_node_frees_its_donor_first(asked, expert, share):
    stock = Patcher(Toy(count=8))
    size = stock.model_size()
    (patcher,) = nodes.Donor().run(A, size / 4 / 2**30, B, expert, True, model=stock)
    patcher.run(sample())
    held = report(patcher)["devices"][B]["weight_bytes"]
    assert held == pytest.approx(share * size, abs=weight_bytes(Block().up))
    assert asked[0] == "models" and asked[1][0] == B and asked[1][1] >= held


@pytest.mark.virtual
def test_automatic_frees_only_the_cards_that_it_will_use(asked):
    vgpu.configure(vgpu.Card(flops=1e9), *[vgpu.Card(flops=1e5, link=1e5)] * 3)
    (patcher,) = nodes.Place().run(model=Patcher(Toy()))
    patcher.run(sample())
    assert list(report(patcher)["devices"]) == [A] and asked == []


def test_every_input_has_a_tooltip_and_the_workflows_use_only_those():
    inputs = {}
    for key, node in nodes.NODE_CLASS_MAPPINGS.items():
        inputs[key] = {name: spec for group in node.INPUT_TYPES().values() for name, spec in group.items()}
        assert node.DESCRIPTION and all(spec[1]["tooltip"] for spec in inputs[key].values())
    used = [
        node for path in PACK.parent.glob("example_workflows/*.json") for node in json.loads(path.read_text())["nodes"]
    ]
    ours = [node for node in used if node["type"].startswith("HookParallel")]
    assert ours and all({each["name"] for each in node["inputs"]} == set(inputs[node["type"]]) for node in ours)


def test_the_installer_refuses_a_folder_that_is_no_comfyui(tmp_path):
    result = subprocess.run([sys.executable, PACK / "install.py", tmp_path], capture_output=True, text=True)
    assert result.returncode == 2 and "main.py" in result.stderr
