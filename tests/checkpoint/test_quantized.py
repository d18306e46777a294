"""Quantized single files. comfy-kitchen packs and unpacks them, and diffusers loads the unpacked weights to compare."""

import copy
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import hookparallel as hp
from tests.checkpoint.single_files import FAMILIES, LAYOUTS, Family, pack, save, text
from tests.cli.running import run as command
from tests.support import pipelines
from tests.support.rig import A, B, assert_same, leaves, to, vgpu

pytestmark = pytest.mark.usefixtures("no_gradients")

MIXED = list(LAYOUTS)
ON_DISK, IN_RAM, ON_A_DONOR = ({"": {"compute": A, "store": store}} for store in ("disk", "cpu", B))


@dataclass
class Case:
    family: Family
    file: Path
    plain: nn.Module
    inputs: dict

    def load(self, placement=A, **options):
        return hp.from_pretrained(self.family.model_class, self.file, placement, **options)

    def call(self, model):
        return model(**to(A, self.inputs), return_dict=False)

    def check(self, model, tolerance=2e-5):
        """Where a card's kernels quantize the activations too, only the size of the error can be judged."""
        found, expected = self.call(model), self.call(self.plain)
        if torch.get_device_module(A).get_device_capability(torch.device(A)):
            assert error(found, expected) < 0.15
        else:
            assert_same(found, expected, exact=False, tolerance=tolerance)


def error(found, expected):
    pairs = [(got.float().cpu(), leaves(expected)[path].float().cpu()) for path, got in leaves(found).items()]
    return max(float((got - want).norm() / want.norm()) for got, want in pairs)


def case(folder, name="h3", formats=MIXED, style="tensors", prefix="", edit=None, **options):
    family = FAMILIES[name]
    tensors, header, unpacked = pack(family.state(folder), formats, style, prefix)
    if edit:
        edit(tensors, unpacked)
    plain = family.model_class.from_single_file(unpacked, config=str(folder), **options).eval().to(A)
    return Case(family, save(tensors, folder / "packed.safetensors", header), plain, family.inputs())


def held(model):
    return sum(row["weight_bytes"] for row in hp.installation_of(model).report()["devices"].values())


def tensor_bytes(file):
    return sum(tensor.nbytes for tensor in load_file(file).values())


@pytest.mark.parametrize("format", LAYOUTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_gives_the_result_of_its_unpacked_weights(family, format, tmp_path, events):
    made = case(tmp_path, family, [format])
    model = made.load(on_event=events)
    for key, value in made.plain.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key] + 0, value, rtol=1e-6, atol=1e-7)
    made.check(model)
    assert events.named("weights_packed") and not events.warnings
    # A part of a fused layer gets whole tiles of scales, which count at this size.
    assert held(model) <= (1.1 if format not in ("nvfp4", "mxfp8") else 1.2) * tensor_bytes(made.file)


@pytest.mark.parametrize(
    ("formats", "style", "prefix"),
    [
        (MIXED, "tensors", "model.diffusion_model."),
        (MIXED, "header", ""),
        (MIXED, "header", "model.diffusion_model."),
        (["e4m3"], "old", ""),
        (["e5m2"], "old", "model.diffusion_model."),
        (["e4m3"], "bare", ""),
    ],
)
@pytest.mark.parametrize("family", ["wan", "flux", "h3"])
def test_each_way_of_describing_the_layers(family, formats, style, prefix, tmp_path, events):
    made = case(tmp_path, family, formats, style, prefix)
    made.check(made.load(on_event=events))
    assert not events.warnings


def test_the_row_order_of_h3s_makers(tmp_path, events):
    made = case(tmp_path, qkv_layout="interleaved")
    made.check(made.load(qkv_layout="interleaved", on_event=events))
    assert not events.warnings
    assert error(made.call(made.load()), made.call(made.plain)) > 1e-3


def test_fp8_saved_as_bytes_and_an_input_that_is_smoothed(tmp_path):
    def edit(tensors, unpacked):
        for key in [key for key in tensors if key.endswith("comfy_quant")]:
            layer = key.removesuffix("comfy_quant")
            tensors[f"{layer}weight"] = tensors[f"{layer}weight"].view(torch.uint8)
            tensors[f"{layer}pre_quant_scale"] = smoothing = 0.5 + torch.rand(unpacked[f"{layer}weight"].shape[1])
            unpacked[f"{layer}weight"] *= smoothing

    made = case(tmp_path, formats=["e4m3", "nvfp4"], edit=edit)
    made.check(made.load())


@pytest.mark.parametrize(
    "placement",
    [
        "auto",
        ON_DISK,
        IN_RAM,
        ON_A_DONOR,
        hp.Pipeline({A: 1, B: 1}),
        hp.Pipeline({A: 1, B: 1}, micro_batches=2),
        hp.Replicate({A: 1, B: 1}),
        hp.SequenceParallel({A: 1, B: 1}),
        hp.SequenceParallel({A: 1}, slices=3),
    ],
    ids=str,
)
def test_every_mode(placement, tmp_path, events):
    made = case(tmp_path, "wan")
    model = made.load(placement, on_event=events, dtype=torch.float32)
    for _ in range(3):
        made.check(model)
    assert not events.warnings and not [event for event in events.named("gathered") if "linear" in event["operation"]]
    hp.uninstall(model)
    made.check(model.to(A))


@pytest.mark.parametrize("family", ["flux", "z-image", "h3"])
def test_fused_and_reordered_layers_stream_from_the_file(family, tmp_path, events):
    made = case(tmp_path, family)
    model = made.load(ON_DISK, on_event=events)
    made.check(model)
    devices = hp.installation_of(model).report()["devices"]
    assert devices["disk"]["weight_bytes"] > 10 * devices["cpu"]["weight_bytes"]
    assert not events.warnings


def test_under_inference_mode_autocast_and_gradients(tmp_path):
    made = case(tmp_path, "wan")
    with torch.inference_mode():
        made.check(made.load(ON_DISK))
    model = made.load(ON_DISK)
    with torch.inference_mode():
        made.check(model)
    with torch.enable_grad():
        made.check(model)
    layer, x = made.load("cpu").blocks[0].attn1.to_q, torch.randn(3, 64)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(layer(x), made.plain.blocks[0].attn1.to_q.cpu()(x), exact=False, tolerance=0.02)


def test_compiled_blocks(tmp_path):
    made = case(tmp_path, "wan")
    model = made.load("cpu")
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert error(model(**made.inputs, return_dict=False), made.call(made.plain)) < 0.02


def test_a_16_bit_dtype_leaves_the_weights_packed(tmp_path):
    made = case(tmp_path, "wan")
    model = made.load(dtype=torch.bfloat16)
    assert model.dtype == model.blocks[0].attn1.to_q.weight.dtype == torch.bfloat16
    assert held(model) < tensor_bytes(made.file)
    inputs = {name: value.to(A, torch.bfloat16) for name, value in made.inputs.items()}
    assert error(model(**inputs, return_dict=False), made.call(made.plain)) < 0.1


def test_weights_into_an_empty_model_and_then_another_file(tmp_path):
    (tmp_path / "other").mkdir()
    first, second = case(tmp_path, "wan", ["int8"]), case(tmp_path / "other", "wan", ["nvfp4"])
    model = copy.deepcopy(first.plain).to("meta")
    hp.install(model, ON_DISK, weights=first.file)
    first.check(model)
    with pytest.raises(hp.DoesNotFit):
        hp.install(model, hp.Offload(A, {A: 10, "cpu": 10}), weights=second.file)
    first.check(model)
    hp.install(model, IN_RAM, weights=second.file)
    second.check(model)


def test_a_model_of_no_library_with_other_names(tmp_path):
    plain = nn.Sequential(nn.Linear(40, 24), nn.GELU(), nn.Linear(24, 8))  # which the formats pad
    state = {f"layers.{key}": value for key, value in plain.state_dict().items()}
    tensors, _, unpacked = pack(state, ["nvfp4", "mxfp8"])
    plain.load_state_dict({key.removeprefix("layers."): value for key, value in unpacked.items()})
    model, x = copy.deepcopy(plain).to("meta"), torch.randn(3, 40, device=A)
    hp.install(model, A, weights=save(tensors, tmp_path / "file.safetensors"), rename={"layers.": ""})
    assert_same(model(x), plain.to(A)(x), exact=False)


@pytest.mark.parametrize("placement", [A, ON_DISK, hp.SequenceParallel({A: 1, B: 1})], ids=str)
def test_a_lora_works_and_is_never_fused_in_vain(placement, tmp_path):
    made = case(tmp_path, "wan")
    trained, model = copy.deepcopy(made.plain), made.load(placement)
    trained.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_out.0", "proj"], init_lora_weights=False))
    before = made.call(model)
    for each in (made.plain, model):
        each.load_lora_adapter(peft.get_peft_model_state_dict(trained), prefix=None, adapter_name="style")
        each.set_adapters("style", 0.7)
    made.check(model)
    assert error(made.call(model), before) > 0.01
    for safely in (False, True):
        with pytest.raises(hp.HookParallelError, match="Leave a LoRA unfused"):
            model.fuse_lora(safe_fusing=safely)
    made.check(model)
    model.unload_lora()
    assert_same(made.call(model), before, exact=False)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.add_(1),
        lambda weight: weight[3].zero_(),
        lambda weight: weight.t()[:2].data.zero_(),
        lambda weight: weight.__setitem__(0, 1.0),
        lambda weight: weight.copy_(weight + 1),
        lambda weight: setattr(weight, "data", weight + 1),
        lambda weight: torch.add(weight, 1, out=weight),
    ],
)
def test_no_edit_is_lost_without_a_word(edit, tmp_path):
    with pytest.raises(hp.HookParallelError, match="cannot be edited"):
        edit(case(tmp_path, "wan").load().blocks[0].attn1.to_q.weight)


def test_saving_gives_true_values_or_an_error(tmp_path):
    made = case(tmp_path, "wan")
    model = made.load("cpu")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    twin = made.load("cpu")
    twin.load_state_dict(state := torch.load(tmp_path / "state.pt", weights_only=False))
    made.plain.load_state_dict(state)
    made.check(made.load())
    with pytest.raises(hp.HookParallelError, match="dequantize"):
        model.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("family", ["wan", "h3"])
def test_a_plain_fp8_file_keeps_its_size(family, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    state = {key: value.to(torch.float8_e4m3fn) for key, value in FAMILIES[family].state(tmp_path).items()}
    cls, file = FAMILIES[family].model_class, save(state, tmp_path / "fp8.safetensors")
    plain = cls.from_single_file({key: value.float() for key, value in state.items()}, config=str(tmp_path)).eval()
    model = hp.from_pretrained(cls, file, A, dtype="auto")
    assert model.dtype == torch.bfloat16 and held(model) <= 1.15 * tensor_bytes(file)
    inputs = to(A, FAMILIES[family].inputs())
    narrow = {name: value.bfloat16() if name.endswith("states") else value for name, value in inputs.items()}
    assert error(model(**narrow, return_dict=False), plain.to(A)(**inputs, return_dict=False)) < 0.05


def _set(key, value):
    return lambda tensors, _: tensors.__setitem__(f"blocks.0.self_attn.q.{key}", value)


def _drop(key):
    return lambda tensors, _: tensors.pop(f"blocks.0.self_attn.q.{key}")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (_set("comfy_quant", text('{"format": "asym_w4a8_int8"}')), "self_attn.q.*format 'asym_w4a8_int8'.*nvfp4"),
        (_set("comfy_quant", text('{"format": "nvfp4"}')), "described as nvfp4, but holds torch.int8"),
        (_set("comfy_quant", text('{"format": "int8_tensorwise", "convrot": true}')), "rotated in groups of 256"),
        (_set("comfy_quant", text("{")), "not valid JSON"),
        (_set("comfy_quant", text("[1]")), "is described as"),
        (_set("weight_scale", torch.ones(5)), r"weight_scale of the shape \(5,\)"),
        (_set("weight_scale", torch.ones(1, 64)), r"weight_scale of the shape \(1, 64\)"),
        (_set("weight_zero_point", torch.ones(1)), "quantization scales.*weight_zero_point"),
        (_drop("weight_scale"), "lacks its weight_scale"),
        (_drop("comfy_quant"), "self_attn.q.weight_scale.*does not say"),
    ],
)
def test_a_layer_that_cannot_be_read_is_refused_by_name(edit, message, tmp_path):
    with pytest.raises(hp.HookParallelError, match=message):
        case(tmp_path, "wan", ["int8"], edit=edit).load()


def test_without_comfy_kitchen_the_error_names_the_extra(tmp_path, monkeypatch):
    made = case(tmp_path)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    with pytest.raises(hp.HookParallelError, match=r"hookparallel\[quantized\]"):
        made.load()


def test_a_pruned_h3_gets_diffusers_reason(tmp_path):
    made = case(tmp_path, edit=lambda tensors, _: tensors.update(adaln_t_table=torch.zeros(2, 2)))
    with pytest.raises(hp.HookParallelError, match="pruned MiniMax-H3"):
        made.load()


def text_encoder(name):
    if name == "umt5":
        return transformers.UMT5EncoderModel(transformers.UMT5Config(**pipelines.t5_sizes(2))).eval()
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=32, num_hidden_layers=2, head_dim=32, tie_word_embeddings=True, **sizes
    )
    return transformers.Qwen3ForCausalLM(config).eval()


@pytest.mark.parametrize("table", ["e4m3", "int8 rotated", "nvfp4"])
@pytest.mark.parametrize("name", ["umt5", "qwen3"])
def test_a_text_encoder_with_a_quantized_table_of_tokens(name, table, tmp_path, events):
    plain = text_encoder(name)
    plain.config.save_pretrained(tmp_path)
    state = {key: value.detach() for key, value in plain.named_parameters()}
    first = next(iter(state))
    narrow = {key: state.pop(key) for key in list(state) if "relative_attention" in key}
    tensors, _, unpacked = pack(state, MIXED)
    own, _, unpacked_table = pack({"layers.weight": state[first]}, [table])
    tensors |= {first.removesuffix("weight") + key.removeprefix("layers."): value for key, value in own.items()}
    plain.load_state_dict(unpacked | {first: unpacked_table["layers.weight"]}, strict=False)
    file, ids = save(tensors | narrow, tmp_path / "encoder.safetensors"), torch.randint(16, (2, 9), device=A)
    built = hp.from_pretrained(type(plain), file, IN_RAM, on_event=events)
    empty = copy.deepcopy(plain).to("meta")
    hp.install(empty, A, weights=file, on_event=events)
    for model in (built, empty):
        assert error(model(ids)[0], plain.to(A)(ids)[0]) < (0.05 if not vgpu else 1e-5)
        assert held(model) <= 1.1 * tensor_bytes(file)
    assert not events.warnings


def test_files_as_components_of_a_pipeline(tmp_path):
    pipe, files = pipelines.built(pipelines.wan), {}
    pipe.save_pretrained(tmp_path / "wan")
    for name in ("transformer", "text_encoder"):
        state = {key: value for key, value in getattr(pipe, name).named_parameters() if "relative_att" not in key}
        tensors, _, unpacked = pack({key: value.detach() for key, value in state.items()}, MIXED)
        files[name] = save(getattr(pipe, name).state_dict() | tensors, tmp_path / f"{name}.safetensors")
        getattr(pipe, name).load_state_dict(unpacked, strict=False)
        for weights in (tmp_path / "wan" / name).glob("*.safetensors"):
            weights.unlink()
    expected = pipelines.run(pipe.to(A))
    by_path = hp.from_pretrained(diffusers.WanPipeline, tmp_path / "wan", "auto", strict=True, **files)
    assert error(pipelines.run(by_path), expected) < (0.1 if not vgpu else 1e-4)
    loaded = {
        name: hp.from_pretrained(type(getattr(pipe, name)), file, "cpu", config=tmp_path / "wan", subfolder=name)
        for name, file in files.items()
    }
    by_model = hp.from_pretrained(diffusers.WanPipeline, tmp_path / "wan", "auto", **loaded)
    assert error(pipelines.run(by_model), expected) < (0.1 if not vgpu else 1e-4)
    with pytest.raises(hp.HookParallelError, match="scheduler is no model"):
        hp.from_pretrained(diffusers.WanPipeline, tmp_path / "wan", "auto", scheduler="euler", **files)


def test_the_example(tmp_path, monkeypatch, capsys):
    pipe = pipelines.built(pipelines.flux, double=1, single=1, t5=pipelines.t5_sizes(1))
    pipe.save_pretrained(tmp_path / "flux")
    file = save(pack(pipe.transformer.state_dict(), MIXED)[0], tmp_path / "flux_int8.safetensors")
    options = ["--steps", "1", "--size", "16", "--output", str(tmp_path / "fox.png")]
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path / "flux"), "a fox", f"transformer={file}", *options])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quantized_file.py"), run_name="__main__")
    assert (tmp_path / "fox.png").stat().st_size and "transformer: offload, 1 calls" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_gives_what_comfy_kitchen_makes_of_each_layer(kind, tmp_path, events, monkeypatch):
    from comfy_kitchen.tensor import QuantizedTensor

    monkeypatch.setattr("hookparallel.checkpoint.comfy_quant.CHUNK", 40_000)
    family = FAMILIES["wan"]
    plain = family.model_class(**family.config | {"ffn_dim": 256}).eval()
    plain.save_pretrained(tmp_path)
    model = hp.from_pretrained(family.model_class, tmp_path, ON_DISK, quantize=kind, on_event=events)
    layers = [layer for layer in plain.blocks.modules() if isinstance(layer, nn.Linear)]
    for layer in layers:
        options = {"per_channel": True, "convrot": layer.in_features == 256} if kind == "int8" else {}
        layout = "TensorWiseINT8Layout" if kind == "int8" else "TensorCoreFP8Layout"
        layer.weight.copy_(QuantizedTensor.from_float(layer.weight.detach(), layout, **options).dequantize())
    Case(family, tmp_path, plain.to(A), family.inputs()).check(model, tolerance=1e-4)
    assert events.named("weights_quantized")[0]["count"] == len(layers)
    assert held(model) < 0.4 * sum(weight.nbytes for weight in plain.parameters())


@pytest.mark.parametrize("quantize", ["int8", {"transformer_2": "fp8"}])
def test_quantize_in_a_pipeline_spares_the_vae(quantize, tmp_path, events):
    pipe = pipelines.built(pipelines.wan)
    pipe.save_pretrained(tmp_path)
    loaded = hp.from_pretrained(diffusers.WanPipeline, tmp_path, "auto", quantize=quantize, on_event=events)
    assert 0 < error(pipelines.run(loaded), pipelines.run(pipe.to(A))) < 0.1
    quantized = {event["model"] for event in events.named("weights_quantized")}
    assert quantized == ({"transformer", "transformer_2", "text_encoder"} if quantize == "int8" else set(quantize))


def test_quantize_says_what_it_cannot_do(tmp_path, events):
    model = nn.Sequential(nn.Linear(8, 8))
    file = save(model.state_dict(), tmp_path / "small.safetensors")
    hp.install(model, A, weights=file, quantize="fp8", on_event=events)
    assert events.warnings == ["nothing_quantized"]
    for options, message in [
        ({"weights": file, "quantize": "int4"}, "'int4'. Give 'int8' or 'fp8'"),
        ({"weights": file, "quantize": {"unet": "int8"}}, "For one model"),
        ({"quantize": "int8"}, "how to read weights="),
    ]:
        with pytest.raises(hp.HookParallelError, match=message):
            hp.install(model, A, **options)


@pytest.mark.parametrize("options", [[], ["--class", "WanTransformer3DModel"]])
def test_plan_lists_the_formats_at_their_size(options, tmp_path):
    made = case(tmp_path, "wan", ["int8 rotated", "nvfp4"])
    result = command("plan", made.file, "--placement", A, "--json", *options)
    assert result["quantized"] == {"": "20 rotated int8, 20 nvfp4"}
    assert 0.95 < result["memory"][A]["used"] / tensor_bytes(made.file) < 1.1
    assert "20 rotated int8" in command("plan", made.file, *options)


@pytest.fixture
def kernels(monkeypatch):
    """Notes which of comfy-kitchen's products run on which card. Those for blocks need a real card, so they unpack."""
    import comfy_kitchen as kitchen

    def nvfp4(a, b, a_scale, b_scale, a_blocks, b_blocks, bias, dtype):
        pair = (
            kitchen.dequantize_nvfp4(a, a_scale, a_blocks, dtype),
            kitchen.dequantize_nvfp4(b, b_scale, b_blocks, dtype),
        )
        return nn.functional.linear(*pair, bias)

    def mxfp8(a, b, a_blocks, b_blocks, bias, dtype):
        pair = kitchen.dequantize_mxfp8(a, a_blocks, dtype), kitchen.dequantize_mxfp8(b, b_blocks, dtype)
        return nn.functional.linear(*pair, bias)

    def note(owner, name, function=None):
        function = function or getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x, *args: seen.add((name, str(x.device))) or function(x, *args))

    seen = set()
    note(kitchen, "int8_linear")
    note(kitchen.scaled_mm_v2, "scaled_mm_v2")
    note(kitchen, "scaled_mm_nvfp4", nvfp4)
    note(kitchen, "scaled_mm_mxfp8", mxfp8)
    return seen


@pytest.mark.virtual
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_card_of_a_split_takes_the_kernels_that_it_has(dtype, kernels, tmp_path, events):
    vgpu.configure(vgpu.Card(capability=(12, 0)), vgpu.Card(capability=(8, 6)))
    made = case(tmp_path, "wan")
    model = made.load(hp.SequenceParallel({A: 1, B: 1}), dtype=dtype, on_event=events)
    inputs = {name: value.to(A, dtype) for name, value in made.inputs.items()}
    assert 1e-4 < error(model(**inputs, return_dict=False), made.call(made.plain)) < 0.06
    names = "int8_linear", "scaled_mm_v2", "scaled_mm_nvfp4", "scaled_mm_mxfp8"
    assert kernels == {*((name, A) for name in names), ("int8_linear", B)}
    assert {(event["device"], event["units"]) for event in events.named("computed_unpacked")} == {
        (B, "fp8"),
        (B, "fp4"),
    }
    assert not events.warnings


@pytest.mark.virtual
@pytest.mark.parametrize("style", ["old", "tensors"])
def test_a_file_that_asks_for_full_precision_gets_it(style, kernels, tmp_path):
    def edit(tensors, _):
        exact = text('{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}')
        tensors |= {key: exact for key in tensors if key.endswith("comfy_quant")}
        tensors |= {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if style == "old" else {}

    vgpu.configure(vgpu.Card(capability=(12, 0)))
    made = case(tmp_path, "wan", ["e4m3"], style, edit=edit)
    assert error(made.call(made.load()), made.call(made.plain)) < 1e-5
    assert not kernels
