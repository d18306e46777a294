"""If the model's own library loads it, we load it, to the same values."""

import json
import struct

import diffusers
import gguf
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file, save_file

import hookparallel as hp
from tests.checkpoint.architectures import AUTO_CLASSES, DIFFUSERS, inputs_for, stirred, transformers_model
from tests.checkpoint.files import write_gguf
from tests.support import models, pipelines
from tests.support.rig import A, assert_same, places, to, weight_bytes

pytestmark = pytest.mark.usefixtures("no_gradients")
ON_DISK = {"": {"compute": "cpu", "store": "disk"}}  # some architectures use operators that the virtual GPUs lack


def assert_alike(model, expected, inputs=None):
    """Each tensor, each tie, and the output, bit for bit."""

    def tensors(each):
        named = [*each.named_parameters(), *each.named_buffers()]
        return {name: (kind_of(name, t), t.dtype, t.cpu().tolist()) for name, t in named}

    def kind_of(name, tensor):
        """Experts that rest on disk stay in parts."""
        kind = type(tensor).__name__.replace("Watched", "")
        return kind.replace("PackedWeight", "Parameter") if ".experts." in name else kind

    found, wanted = tensors(model), tensors(expected)
    assert [name for name in {*found, *wanted} if found.get(name) != wanted.get(name)] == []
    if inputs:
        for parameter in expected.parameters():
            parameter.data = parameter.data.clone()  # as mapped it is unaligned, and the CPU then rounds otherwise
        assert_same(model(**inputs)[0], expected(**inputs)[0], exact=True)


def empty_like(model, dtype=None):
    with torch.device("meta"):
        empty = (
            type(model).from_config(model.config)
            if isinstance(model, diffusers.ModelMixin)
            else type(model)(model.config)
        )
    return empty.eval() if dtype is None else torch.nn.Module.to(empty.eval(), dtype)


def edit(folder, change, name="model.safetensors"):
    state = {key: value.clone() for key, value in load_file(folder / name).items()}
    save_file(change(state), folder / name, metadata={"format": "pt"})


def assert_loads_alike(cls, folder, inputs=None, card="cpu", **options):
    """Through ``weights=`` and through ``hp.from_pretrained``. Returns the first's events and the second's model."""
    expected, events = cls.from_pretrained(folder, **options), []
    model = empty_like(expected)
    placement, inputs = {"": {"compute": card, "store": "disk"}}, to(card, inputs)
    hp.install(model, placement, weights=folder, on_event=events.append, strict=True, **options)
    assert_alike(model, expected.to(card), inputs)
    built = hp.from_pretrained(cls, folder, placement, **options)
    assert_alike(built, expected, inputs)
    assert type(built) is type(expected) and not built.training
    return {event["event"]: event for event in events}, built


@pytest.mark.parametrize("kind", AUTO_CLASSES)
def test_transformers_architectures(kind, tmp_path):
    source = transformers_model(kind)
    source.save_pretrained(tmp_path)
    events, built = assert_loads_alike(AUTO_CLASSES[kind], tmp_path, inputs_for(source))
    assert not events.keys() & {"read_by_name", "keys_unused", "dtype_differs"}
    assert hp.installation_of(built).report()["devices"]["disk"]["weight_bytes"]
    if kind in ("mixtral", "qwen3_moe"):
        assert "experts_left_apart" in events and "converted_in_ram" not in events
    if kind in ("llama", "vit", "gemma3", "llava", "gpt_neox"):
        assert "weights_converted" not in events and "converted_in_ram" not in events


@pytest.mark.parametrize("kind", DIFFUSERS)
def test_diffusers_architectures(kind, tmp_path):
    source, inputs = DIFFUSERS[kind]()
    stirred(source).save_pretrained(tmp_path, max_shard_size="50KB")
    events, _ = assert_loads_alike(type(source), tmp_path, inputs, A)
    assert [name for name, event in events.items() if event["level"] != "info"] == []


def test_a_head_that_differs_from_the_embedding_it_is_tied_to(tmp_path):
    source = transformers_model("t5")
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {**state, "lm_head.weight": torch.randn(64, 32)})
    expected = type(source).from_pretrained(tmp_path)
    model = empty_like(source)
    hp.install(model, ON_DISK, weights=tmp_path)
    assert_alike(model, expected, inputs_for(source))
    assert not torch.equal(model.lm_head.weight, model.shared.weight)


def test_a_model_whose_ties_were_lost_on_meta_is_tied_again(tmp_path):
    source = transformers_model("gpt2")
    source.save_pretrained(tmp_path)
    with init_empty_weights():
        model = type(source)(source.config).eval()
    hp.install(model, A, weights=tmp_path)
    assert_alike(model, source)


STALE = {
    "gpt2": {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)},
    "llama": {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)},
    "t5": {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": torch.ones(32, 2)},
}


@pytest.mark.parametrize("kind", STALE)
def test_keys_that_the_library_ignores(kind, tmp_path):
    source = transformers_model(kind)
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: state | STALE[kind])
    events, _ = assert_loads_alike(type(source), tmp_path, inputs_for(source))
    assert events["keys_ignored"]["keys"] == list(STALE[kind]) and "keys_unused" not in events


def test_a_part_of_the_model(tmp_path):
    transformers_model("t5").save_pretrained(tmp_path)
    assert_loads_alike(transformers.T5EncoderModel, tmp_path, {"input_ids": torch.ones(1, 3).long()})


@pytest.mark.parametrize(
    ("kind", "rename"),
    [
        (
            "bert",
            lambda key: key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"),
        ),
        ("gpt2", lambda key: key.removeprefix("transformer.")),
    ],
)
def test_older_names(kind, rename, tmp_path):
    source = transformers_model(kind)
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {rename(key): value for key, value in state.items()})
    assert_loads_alike(type(source), tmp_path, inputs_for(source))


def test_a_model_among_others_in_one_file(tmp_path):
    source = transformers_model("mixtral")
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {f"text_encoders.one.{key}": value for key, value in state.items()})
    hp.install(model := empty_like(source), ON_DISK, weights=tmp_path)
    assert_alike(model, source)


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("shard", ["10KB", "1GB"])
def test_a_variant_beside_the_full_file(variant, shard, tmp_path):
    for source, name in ((transformers_model("llama"), None), (transformers_model("llama").half(), "fp16")):
        source.save_pretrained(tmp_path, variant=name, max_shard_size=shard)
    assert_loads_alike(type(source), tmp_path, variant=variant, dtype=torch.float16 if variant else torch.float32)


def test_an_index_that_picks_between_duplicates(tmp_path):
    source = transformers_model("llama")
    source.save_pretrained(tmp_path, max_shard_size="20KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    first, last = min(index.values()), max(index.values())
    key = next(key for key in index if index[key] == last)
    edit(tmp_path, lambda state: {**state, key: torch.zeros_like(source.state_dict()[key])}, first)
    assert_loads_alike(type(source), tmp_path, inputs_for(source))


def test_a_bin_file(tmp_path):
    source = transformers_model("gpt2")
    source.config.save_pretrained(tmp_path)
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    events, _ = assert_loads_alike(type(source), tmp_path, inputs_for(source))
    assert "converted_in_ram" not in events or torch.__version__ < "2.9"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("build", ["t5", "llama", "mixtral", models.wan])
def test_dtype_keeps_in_float32_what_the_model_says(build, dtype, tmp_path):
    source = stirred(build()[0]) if callable(build) else transformers_model(build)
    source.save_pretrained(tmp_path)
    _, built = assert_loads_alike(type(source), tmp_path, dtype=dtype)
    hp.install(model := empty_like(source, dtype), A, weights=tmp_path, strict=True)
    assert_alike(model, built)


def test_fused_experts_stream_to_a_card_beside_weights_on_disk(tmp_path):
    source = transformers_model("mixtral", num_hidden_layers=8, intermediate_size=8, experts_implementation="eager")
    source.save_pretrained(tmp_path)
    size, inputs = weight_bytes(source), to(A, inputs_for(source))
    request = hp.Offload(A, {A: size // 3, "cpu": size * 2 // 3, "disk": "*"})
    model = hp.from_pretrained(type(source), tmp_path, request, experts_implementation="eager")
    assert_same(model(**inputs).logits, source.to(A)(**inputs).logits)
    devices = hp.installation_of(model).report()["devices"]
    assert devices["disk"]["weight_bytes"] and not hp.installation_of(model).report()["warnings"]


def test_the_wrong_checkpoint_is_refused_with_the_nearest_name(tmp_path):
    transformers_model("gpt2").save_pretrained(tmp_path)
    model = empty_like(transformers_model("llama"))
    with pytest.raises(hp.HookParallelError, match=r"lacks 'model\.embed_tokens\.weight'.*nearest name"):
        hp.install(model, A, weights=tmp_path)
    assert places(model) == {"meta"}


def test_a_subclass_that_its_library_cannot_build_is_read_by_name(tmp_path, events):
    class Custom(transformers.LlamaForCausalLM):
        def __init__(self, config, needed):
            super().__init__(config)

    source = transformers_model("llama")
    source.save_pretrained(tmp_path)
    hp.install(model := Custom(source.config, None), A, weights=tmp_path, on_event=events)
    assert_alike(model, source)
    assert events.warnings == ["read_by_name"]


def test_the_generation_config_and_the_options_are_kept(tmp_path):
    source = transformers_model("llama")
    source.generation_config.max_new_tokens = source.generation_config.min_new_tokens = 3
    source.save_pretrained(tmp_path / "inner")
    options = {"subfolder": "inner", "attn_implementation": "eager", "rms_norm_eps": 0.1}
    model = hp.from_pretrained(transformers.AutoModelForCausalLM, str(tmp_path), A, **options)
    expected, ids = type(source).from_pretrained(tmp_path, **options).to(A), torch.arange(2, 6).view(1, 4).to(A)
    assert model.config._attn_implementation == "eager" and model.config.to_dict() == expected.config.to_dict()
    assert model.generate(ids).tolist() == expected.generate(ids).tolist() and model.generate(ids).shape == (1, 7)


def test_an_adapter_is_left_to_the_library(tmp_path, events):
    import peft

    transformers_model("llama").save_pretrained(tmp_path / "base")
    base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(tmp_path / "lora")
    model = hp.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "lora", A, on_event=events)
    assert_alike(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "lora"))
    assert events.named("loaded_by_library")


def test_an_old_vae_whose_attention_has_other_names(tmp_path):
    stirred(pipelines.image_vae()).save_pretrained(tmp_path)
    older = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}

    def rename(key):
        return next((key.replace(new, old) for new, old in older.items() if new in key), key)

    edit(tmp_path, lambda state: {rename(k): v for k, v in state.items()}, "diffusion_pytorch_model.safetensors")
    assert_loads_alike(diffusers.AutoencoderKL, tmp_path)


def original_sd3(model):
    """The layout of the model's makers: fused attention, and the last norm's halves swapped."""
    state, width = {}, model.inner_dim

    def layer(name, *shape):
        state.update({f"{name}.weight": torch.randn(shape) / 8, f"{name}.bias": torch.randn(shape[0])})

    for name, inputs in {"t_embedder": 256, "y_embedder": 32}.items():
        layer(f"{name}.mlp.0", width, inputs)
        layer(f"{name}.mlp.2", width, width)
    layer("x_embedder.proj", width, 4, 2, 2)
    layer("context_embedder", width, 32)
    layer("final_layer.linear", 16, width)
    layer("final_layer.adaLN_modulation.1", 2 * width, width)
    for index, side in [(0, "x"), (0, "context"), (1, "x"), (1, "context")]:
        block, is_last = f"joint_blocks.{index}.{side}_block", (index, side) == (1, "context")
        layer(f"{block}.attn.qkv", 3 * width, width)
        layer(f"{block}.adaLN_modulation.1", (2 if is_last else 6) * width, width)
        for name, shape in {"attn.proj": (1, 1), "mlp.fc1": (4, 1), "mlp.fc2": (1, 4)}.items() if not is_last else ():
            layer(f"{block}.{name}", shape[0] * width, shape[1] * width)
    return {**state, "pos_embed": torch.randn(1, 64, width)}


@pytest.mark.parametrize("quantized", [False, True])
def test_a_single_file_in_its_makers_layout(quantized, tmp_path):
    cls = diffusers.SD3Transformer2DModel
    source = cls(8, 2, 4, 2, 16, 2, 32, 32, 32, 4, 8)
    source.save_config(tmp_path)
    options, state = {"config": str(tmp_path)}, original_sd3(source)
    if quantized:
        path = write_gguf(state, tmp_path / "sd3.gguf", gguf.GGMLQuantizationType.Q4_0)
        options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    else:
        save_file({f"model.diffusion_model.{k}": v for k, v in state.items()}, path := tmp_path / "sd3.safetensors")
    shapes = {"hidden_states": (1, 4, 8, 8), "encoder_hidden_states": (1, 3, 32), "pooled_projections": (1, 32)}
    inputs = to(A, {name: torch.randn(shape) for name, shape in shapes.items()} | {"timestep": torch.ones(1)})
    expected = cls.from_single_file(str(path), **options)
    model = hp.from_pretrained(cls, path, {"": {"compute": A, "store": "disk"}})
    assert_alike(model, expected)
    assert_same(model(**inputs)[0], expected.to(A)(**inputs)[0])
    assert hp.installation_of(model).report()["devices"]["disk"]["weight_bytes"] > 0.7 * weight_bytes(model)


def test_a_language_models_gguf_file(tmp_path, events):
    source = transformers_model("llama")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    state = {names.get_name(key, [".weight"]): value for key, value in source.state_dict().items()}

    def describe(writer):
        sizes = {"block_count": 2, "embedding_length": 32, "feed_forward_length": 48, "head_count": 2, "vocab_size": 64}
        for name, size in {**sizes, "head_count_kv": 2, "context_length": 64, "rope_dimension_count": 16}.items():
            getattr(writer, f"add_{name}")(size)
        writer.add_layer_norm_rms_eps(1e-6)

    path = write_gguf(state, tmp_path / "llama.gguf", gguf.GGMLQuantizationType.Q8_0, "llama", describe)
    expected = type(source).from_pretrained(tmp_path, gguf_file=path.name)
    assert_alike(hp.from_pretrained(transformers.AutoModelForCausalLM, path, A), expected)
    hp.install(model := empty_like(expected), A, weights=path, on_event=events)
    assert_alike(model, expected)
    assert events.warnings == ["dequantized"]


@pytest.mark.parametrize(
    ("cls", "name", "options", "message"),
    [
        (models.Toy, "", {}, "no model or pipeline class"),
        (transformers.AutoModel, "none", {}, "does not exist"),
        (transformers.AutoModel, "", {}, "Cannot build a model"),
        (diffusers.DiffusionPipeline, "", {}, "model_index.json"),
        (transformers.AutoModel, "", {"device_map": "auto"}, "placed twice"),
    ],
)
def test_what_from_pretrained_refuses(cls, name, options, message, tmp_path):
    with pytest.raises(hp.HookParallelError, match=message):
        hp.from_pretrained(cls, tmp_path / name, A, **options)


@pytest.mark.parametrize("use_safetensors", [None, True, False])
@pytest.mark.parametrize("kind", ["llama", "vae"])
def test_among_several_files_the_library_chooses(kind, use_safetensors, tmp_path):
    def build():
        return stirred(pipelines.image_vae()) if kind == "vae" else transformers_model(kind)

    build().save_pretrained(tmp_path)
    own, other = ("diffusion_pytorch_model", "model") if kind == "vae" else ("pytorch_model", "diffusion_pytorch_model")
    torch.save(build().state_dict(), tmp_path / f"{own}.bin")
    save_file(build().state_dict(), tmp_path / f"{other}.safetensors")
    cls, options = type(build()), {"use_safetensors": use_safetensors}
    assert_alike(hp.from_pretrained(cls, tmp_path, A, **options), cls.from_pretrained(tmp_path, **options))
    assert_loads_alike(cls, tmp_path)


def test_a_search_that_the_library_has_changed_leaves_the_load_to_it(tmp_path, monkeypatch, events):
    source = stirred(pipelines.image_vae())
    source.save_pretrained(tmp_path)
    monkeypatch.delattr("diffusers.models.model_loading_utils._fetch_index_file")
    assert_alike(hp.from_pretrained(type(source), tmp_path, A, on_event=events), source)
    assert events.named("loaded_by_library")


@pytest.mark.parametrize("placement", [A, ON_DISK, hp.Auto({"cpu": "*", "disk": "*"})])
@pytest.mark.parametrize(
    ("kind", "cls", "lacking"),
    [
        ("bert", "BertForSequenceClassification", "classifier.weight"),
        ("vit", "ViTModel", "pooler.dense.weight"),
        ("llama", "LlamaForCausalLM", "model.layers.1.mlp.up_proj.weight"),
        ("gpt2", "GPT2LMHeadModel", "transformer.wte.weight"),
    ],
)
def test_keys_that_transformers_fills_in(kind, cls, lacking, placement, tmp_path, events):
    transformers_model(kind).save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {key: value for key, value in state.items() if key != lacking})
    cls = getattr(transformers, cls)
    torch.manual_seed(1)
    expected, report = cls.from_pretrained(tmp_path, output_loading_info=True)
    model = empty_like(expected)
    torch.manual_seed(1)
    assert_alike(hp.from_pretrained(cls, tmp_path, placement, on_event=events), expected)
    torch.manual_seed(1)
    hp.plan(model, placement, weights=tmp_path)
    hp.install(model, placement, weights=tmp_path, on_event=events)
    assert_alike(model, expected)
    assert [event["keys"] for event in events.named("keys_missing")] == [sorted(report["missing_keys"])] * 2
    assert lacking in report["missing_keys"] and not {"kept_in_ram", "converted_in_ram"} & set(events.warnings)


def test_a_speech_model_without_its_training_mask(tmp_path, events):
    source = transformers_model("wav2vec2")
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {key: value for key, value in state.items() if key != "masked_spec_embed"})
    model, inputs = hp.from_pretrained(type(source), tmp_path, "cpu", on_event=events), inputs_for(source)
    assert_same(model(**inputs)[0], source(**inputs)[0])
    assert events.named("keys_missing")[0]["keys"] == ["masked_spec_embed"]


def test_a_checkpoint_that_is_not_this_models_is_not_filled_in(tmp_path):
    source = transformers_model("llama")
    source.save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {key.replace("layers", "blocks"): value for key, value in state.items()})
    with pytest.raises(hp.HookParallelError, match=r"lacks 'model\.layers\.0"):
        hp.install(empty_like(source), A, weights=tmp_path)
    edit(tmp_path, lambda state: {"other": torch.ones(1)})
    with pytest.raises(hp.HookParallelError, match=r"lacks 'model\.embed_tokens"):
        hp.from_pretrained(type(source), tmp_path, A)


@pytest.mark.parametrize(
    ("lacking", "options", "event"),
    [("pos_embed.pos_embed", {}, "keys_missing"), ("proj_out.bias", {"low_cpu_mem_usage": False}, "loaded_by_library")],
)
def test_keys_that_diffusers_fills_in(lacking, options, event, tmp_path, events):
    source, _ = DIFFUSERS["sd3"]()
    source.save_pretrained(tmp_path)
    edit(
        tmp_path, lambda state: {k: v for k, v in state.items() if k != lacking}, "diffusion_pytorch_model.safetensors"
    )
    model = hp.from_pretrained(type(source), tmp_path, "cpu", on_event=events, **options)
    source.proj_out.bias = model.proj_out.bias if options else source.proj_out.bias
    assert_alike(model, source)
    assert lacking in events.named(event)[0]["message"]


def test_a_bad_gguf_file_in_a_folder_never_reaches_the_library(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0) + bytes(1000))
    with pytest.raises(hp.HookParallelError, match="over 32,768 tensors"):
        hp.from_pretrained(transformers.AutoModel, tmp_path, A, gguf_file="model.gguf")


@pytest.mark.parametrize("shard", ["20KB", "1GB"])
@pytest.mark.parametrize("kind", ["llama", "vae"])
def test_a_name_on_the_hub_is_found_in_its_cache(kind, shard, tmp_path, events):
    repository, commit = tmp_path / "models--some--model", "0" * 40
    for variant in (None, "fp16"):
        source = stirred(pipelines.image_vae()) if kind == "vae" else transformers_model(kind)
        source.save_pretrained(repository / "snapshots" / commit / "inner", variant=variant, max_shard_size=shard)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True, "subfolder": "inner", "variant": "fp16"}
    assert_alike(hp.from_pretrained(type(source), "some/model", A, on_event=events, **options), source)
    assert not events.named("loaded_by_library")
