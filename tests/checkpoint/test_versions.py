"""Loading under any version of diffusers and transformers. .ci/run runs this file under the oldest ones too."""

import copy
import importlib
import inspect
import re

import diffusers
import pytest
import torch
import transformers

import hookparallel as hp
from hookparallel.utils import hf_compat
from tests.checkpoint.single_files import FAMILIES, LAYOUTS, pack, save
from tests.support import pipelines
from tests.support.rig import A, assert_same, to

pytestmark = pytest.mark.usefixtures("no_gradients")

STREAMED = {"": {"compute": A, "store": "cpu"}}
IS_CURRENT = hf_compat.is_at_least("transformers", hf_compat.DEFERRING_SINCE)


@pytest.mark.skipif(not IS_CURRENT, reason="older libraries lack the names of features that they do not have")
@pytest.mark.parametrize(("module", "name"), hf_compat.FUNCTIONS + hf_compat.ATTRIBUTES)
def test_each_private_name_is_in_its_library(module, name):
    found = importlib.import_module(module)
    assert re.search(rf"\b{name}\b", inspect.getsource(found))
    assert (module, name) in hf_compat.ATTRIBUTES or callable(getattr(found, name))


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
    ).eval()


@pytest.mark.parametrize("way", ["folder", "file", "weights=", "quantize="])
def test_a_language_model(way, tmp_path, events):
    plain, ids = llama().bfloat16(), torch.randint(16, (2, 5), device=A)
    plain.save_pretrained(tmp_path)
    plain = transformers.LlamaForCausalLM.from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    if way == "weights=":
        model = copy.deepcopy(plain).to("meta")
        hp.install(model, STREAMED, weights=tmp_path, on_event=events)
    else:
        source = tmp_path / "model.safetensors" if way == "file" else tmp_path
        options = {"dtype": torch.bfloat16, "quantize": "int8" if way == "quantize=" else None, "on_event": events}
        model = hp.from_pretrained(transformers.AutoModelForCausalLM, source, STREAMED, **options)
    assert_same(model(ids).logits, plain.to(A)(ids).logits, exact=False, tolerance=0.02 if way == "quantize=" else 0)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not events.warnings
    assert bool(events.named("weights_quantized")) == (way == "quantize=")
    by_library = [event["reason"] for event in events.named("loaded_by_library")]
    assert [transformers.__version__ in reason for reason in by_library] == [True] * (
        way == "folder" and not IS_CURRENT
    )


@pytest.mark.parametrize("where", ["file", "folder"])
def test_a_quantized_text_encoder_keeps_its_scales(where, tmp_path):
    plain = transformers.UMT5EncoderModel(transformers.UMT5Config(**pipelines.t5_sizes(2))).eval()
    plain.config.save_pretrained(tmp_path)
    state = {key: value.detach() for key, value in plain.named_parameters()}
    tensors, _, unpacked = pack({key: value for key, value in state.items() if "relative" not in key}, ["e4m3"], "old")
    file, ids = save(state | tensors, tmp_path / "model.safetensors"), torch.randint(16, (2, 5), device=A)
    plain.load_state_dict(unpacked, strict=False)
    model = hp.from_pretrained(type(plain), file if where == "file" else tmp_path, STREAMED, strict=True)
    assert_same(model(ids)[0], plain.to(A)(ids)[0], exact=False)


@pytest.mark.virtual
def test_a_quantized_denoiser(tmp_path):
    family = FAMILIES["wan"]
    tensors, _, unpacked = pack(family.state(tmp_path), list(LAYOUTS))
    plain, inputs = family.model_class.from_single_file(unpacked, config=str(tmp_path)).to(A), to(A, family.inputs())
    model = hp.from_pretrained(family.model_class, save(tensors, tmp_path / "wan.safetensors"), STREAMED)
    assert_same(model(**inputs), plain(**inputs), exact=False)


@pytest.mark.parametrize("options", [{}, {"ignore_mismatched_sizes": True}])
def test_a_model_and_a_pipeline_get_the_dtype_that_is_asked_for(options, tmp_path):
    pipe = pipelines.built(pipelines.flux, double=1, single=1, t5=pipelines.t5_sizes(1))
    pipe.save_pretrained(tmp_path)
    cls = diffusers.FluxTransformer2DModel
    assert hp.from_pretrained(cls, tmp_path / "transformer", A, dtype="bf16", **options).dtype == torch.bfloat16
    loaded = hp.from_pretrained(diffusers.FluxPipeline, tmp_path, "auto", dtype=torch.bfloat16)
    assert {model.dtype for model in pipelines.models_of(loaded).values()} == {torch.bfloat16}
    expected = diffusers.FluxPipeline.from_pretrained(tmp_path, torch_dtype=torch.bfloat16).to(A)
    assert_same(pipelines.run(loaded), pipelines.run(expected), exact=False, tolerance=0.05)


@pytest.mark.parametrize(
    ("cls", "library", "version"),
    [(transformers.LlamaForCausalLM, "transformers", "4.46.3"), (diffusers.FluxPipeline, "diffusers", "0.31.0")],
)
def test_a_library_that_is_too_old_is_named(cls, library, version, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.import_module(library), "__version__", version)
    with pytest.raises(hp.HookParallelError, match=f"needs {library} {hf_compat.OLDEST[library]} .* is {version}"):
        hp.from_pretrained(cls, tmp_path)
