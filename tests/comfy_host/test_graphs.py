"""Graphs with placed and plain branches, rewired between runs of the real server, against the same without our nodes.

The server caches outputs, asks them questions and drops them as it likes, which no test in process sees.
``COMFYUI_SEEDS`` sets how many random sessions are tried.
"""

import os
import random
import uuid

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.comfy_host import families
from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.server import serving
from tests.support.rig import A, B

pytestmark = [needs_comfyui, pytest.mark.virtual]

SEEDS = range(int(os.environ.get("COMFYUI_SEEDS", "3")))
RUNS = 6
MODES = ["automatic", "pipeline", "offload", "batch split", "token split", "interleaved"]
PIPELINE = "HookParallelPlace", {"mode": "pipeline"}
DONORS = [
    ("HookParallelDonor", {"compute_device": card, "virtual_vram_gb": 0.003, "donor_device": donor})
    for card, donor in [(A, B), (A, "cpu"), (B, A)]
]
PLACERS = [*(("HookParallelPlace", {"mode": mode}) for mode in MODES), *DONORS]


def write_files(base):
    """Two models and three LoRAs. The last reaches few layers."""
    models, loras = base / "models/diffusion_models", base / "models/loras"
    patcher = families.build("flux", **{**families.LOADABLE, "hidden_size": 128, "num_heads": 1})
    state = patcher.model.diffusion_model.state_dict()
    for index in range(2):
        weights = {key: weight.roll(index, -1) for key, weight in state.items()}
        save_file(weights, models / f"{index}.safetensors")
    for index, part in enumerate(["blocks", "blocks", "single_blocks.1"]):
        weights = families.lora_weights(patcher, index)
        save_file({key: weight for key, weight in weights.items() if part in key}, loras / f"{index}.safetensors")


@pytest.fixture(scope="module", params=[(), ("--cache-classic",)], ids=["keeps outputs", "drops outputs"])
def server(request, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("comfyui"), write_files, request.param) as running:
        yield running


def loader(index=0, device=A):
    return "LoadFor", {"name": f"{index}.safetensors", "device": device}


def lora(model, index=0, strength=1.0):
    inputs = {"model": [model, 0], "lora_name": f"{index}.safetensors", "strength_model": strength}
    return "LoraLoaderModelOnly", inputs


def placer(model, kind, inputs):
    return kind, {"model": [model, 0], **inputs}


def sampler(model, seed, after=None):
    settings = {"seed": seed, "steps": 1, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.8}
    wires = {"positive": ["in", 0], "negative": ["in", 1], "latent_image": [after, 0] if after else ["in", 2]}
    return "KSampler", {"model": [model, 0], **settings, **wires}


def save(model, run):
    return "ModelSave", {"model": [model, 0], "filename_prefix": f"run{run}"}


def without_our_nodes(graph):
    def source(wire):
        kind, inputs = graph.get(wire[0], ("", {}))
        return source(inputs["model"]) if kind.startswith("HookParallel") else wire

    return {
        name: (kind, {key: source(value) if isinstance(value, list) else value for key, value in inputs.items()})
        for name, (kind, inputs) in graph.items()
        if not kind.startswith("HookParallel")
    }


def results(server, graph, session):
    """Each sampler's latent, and the weights in each saved file."""
    nodes = {"in": ("Inputs", {})}
    for name, (kind, inputs) in graph.items():
        nodes[name] = kind, inputs
        if kind == "LoadFor":
            nodes[name] = kind, {**inputs, "session": session}
        elif kind == "KSampler":
            nodes[f"{name} values"] = "Values", {"latent": [name, 0]}
        elif kind == "ModelSave":
            nodes[name] = kind, {**inputs, "filename_prefix": f"{name} {inputs['filename_prefix']}"}
    found = {name: torch.tensor(output["values"]) for name, output in server.run(**nodes).items()}
    for path in (server.base / "output").glob("*.safetensors"):
        found[path.name] = {key: weight.clone() for key, weight in load_file(path).items()}
        path.unlink()
    assert len(found) == sum(kind in ("KSampler", "ModelSave") for kind, _ in graph.values())
    return found


def assert_like_stock(server, graphs):
    session = uuid.uuid4().hex  # so that no cached model is shared
    expected = [results(server, without_our_nodes(graph), f"plain {session}") for graph in graphs]
    for run, (graph, wanted) in enumerate(zip(graphs, expected)):
        found = results(server, graph, session)
        assert found.keys() == wanted.keys()
        for name in wanted:
            most = 1e-6 if name.endswith(".safetensors") else 1e-3
            where = "\n".join([f"{name} in run {run} of", *map(str, graphs[: run + 1])])
            torch.testing.assert_close(found[name], wanted[name], rtol=most, atol=most, msg=f"Differs: {where}")


@pytest.mark.parametrize("node", [PIPELINE, DONORS[0]], ids=["place", "donor"])
@pytest.mark.parametrize("with_lora", ["placed", "load"])
def test_a_lora_stays_on_its_own_branch(server, node, with_lora):
    models = {"load": loader(), "placed": placer("load", *node), "lora": lora(with_lora)}
    plain, placed = ("load", "lora") if with_lora == "placed" else ("lora", "placed")
    graphs = [{**models, "first": sampler(plain, run), "second": sampler(placed, run, "first")} for run in range(3)]
    saves = [{**models, "save": save(model, run)} for run, model in enumerate([plain, placed, plain])]
    assert_like_stock(server, [*graphs, *saves])


def random_model(rng, earlier):
    """A node that makes a model of those before it."""
    first, second = rng.choice(earlier[-2:]), rng.choice(earlier)
    source = rng.choice([first, second])
    merge = "ModelMergeSimple", {"model1": [first, 0], "model2": [second, 0], "ratio": rng.choice([0.3, 0.6])}
    shift = "ModelSamplingFlux", {"model": [source, 0], "max_shift": 3.0, "base_shift": 2.0, "width": 64, "height": 64}
    patched = lora(source, rng.randrange(3), rng.choice([1.0, 0.5]))
    return rng.choices([placer(source, *rng.choice(PLACERS)), patched, merge, shift], [4, 4, 2, 1])[0]


def random_session(seed):
    rng = random.Random(seed)
    models = {f"load{index}": loader(index, rng.choice([A, A, "cpu"])) for index in range(rng.randint(1, 2))}
    models["placed"] = placer("load0", *rng.choice(PLACERS))
    # Among the sampled models are always a plain and a placed branch that differ in a LoRA.
    source, other = rng.sample(["load0", "placed"], 2)
    models["lora"] = lora(source, rng.randrange(3))
    fixed = len(models)
    for index in range(rng.randint(2, 5)):
        models[f"model{index}"] = random_model(rng, list(models))
    names = list(models)
    for run in range(RUNS):
        graph = dict(models)
        sampled = [other, "lora", *rng.sample(names[fixed:], rng.randint(0, 2))]
        rng.shuffle(sampled)
        for index, name in enumerate(sampled):
            graph[f"sampler{index}"] = sampler(name, run, f"sampler{index - 1}" if index else None)
        for index in range(rng.randint(0, 2)):
            graph[f"save{index}"] = save(rng.choice(names), run)
        yield graph
        for position in rng.sample(range(fixed, len(names)), rng.randint(0, 2)):
            models[names[position]] = random_model(rng, names[:position])


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_give_what_they_give_without_our_nodes(server, seed):
    assert_like_stock(server, list(random_session(seed)))
