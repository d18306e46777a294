"""Whole ComfyUI workflows beside stock with dynamic VRAM, in simulated seconds on tests/fakecuda. Needs COMFYUI_DIR.

Each model has its real width and tokens, and a fifth of its blocks, so that its file fits in RAM. Each card has the
room that the real one needs for the driver and the activations, and a fifth of the rest. No value is judged.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests import fakecuda
from tests.comfy_host import on_cuda

ROOT, GB, SCALE = Path(__file__).resolve().parents[1], 1e9, 5
FLOPS, SLOWER, LINK = 7e13, 3.5e13, 1e10
DRIVER = 0.7 * GB  # its context, and what ComfyUI reserves
MACHINES = {"12": [(12, FLOPS)], "16+16": [(16, FLOPS)] * 2, "24+12": [(24, FLOPS), (12, SLOWER)]}  # GiB
RUNS, RANK = 3, 32


@dataclass(frozen=True)
class Workflow:
    kind: str  # the class in comfy.supported_models
    config: dict
    quantized: str
    latents: list
    prompt: tuple[int, int]  # tokens and width
    encoder: float  # GB at full size
    steps: int = 8  # of each denoiser
    denoisers: int = 1


# fmt: off
WORKFLOWS = {
    "h3": Workflow("MiniMaxH3", {"image_model": "minimax_h3", "num_layers": 10, "token_refiner_num_layers": 1},
                   "int8", [(24, 32, 30, 54), (32, 2, 200)], (128, 5120), 15),
    "ltx-2": Workflow("LTXAV", {
        "image_model": "ltxav", "num_layers": 10, "connector_num_layers": 1, "rope_type": "split",
    }, "fp8", [(128, 16, 22, 40), (8, 126, 16)], (256, 3840), 13),
    "z-image": Workflow("ZImage", {
        "image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 3840, "n_layers": 6, "n_heads": 30,
        "n_kv_heads": 30, "cap_feat_dim": 2560, "qk_norm": True, "axes_dims": [32, 48, 48], "z_image_modulation": True,
        "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3, "pad_tokens_multiple": 32,
    }, "int8", [(16, 128, 128)], (64, 2560), 8),
    "krea-2": Workflow("Krea2", {"image_model": "krea2", "layers": 6}, "int8", [(16, 1, 128, 128)], (64, 30720), 5),
    "wan-2.2": Workflow("WAN21_T2V", {
        "image_model": "wan2.1", "model_type": "t2v", "dim": 5120, "ffn_dim": 13824, "num_heads": 40, "num_layers": 8,
    }, "fp8", [(16, 21, 60, 104)], (512, 4096), 6.7, steps=2, denoisers=2),
}
# fmt: on


def denoiser_files(comfy, workflow, folder, name):
    """The model's file, with its blocks' layers quantized, and that of a LoRA for those layers."""
    import torch

    described = getattr(comfy.supported_models, workflow.kind)(dict(workflow.config))
    described.set_inference_dtype(torch.bfloat16, None)
    described.custom_operations = comfy.ops.disable_weight_init
    comfy.memory_management.aimdo_enabled = False  # or its layers would have no weights yet
    network = described.get_model({}, "", device=torch.device("meta")).diffusion_model
    comfy.memory_management.aimdo_enabled = True
    state, lora = {key: each.to("meta") for key, each in network.state_dict().items()}, {}
    dtype, form = {"int8": (torch.int8, "int8_tensorwise"), "fp8": (torch.float8_e4m3fn, "float8_e4m3fn")}[
        workflow.quantized
    ]
    for path, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and any(map(str.isdigit, path.split(".")[1:2])) and path.count(".") > 1:
            state[f"{path}.weight"], state[f"{path}.weight_scale"] = layer.weight.to(dtype), torch.ones(())
            state[f"{path}.comfy_quant"] = torch.tensor(list(json.dumps({"format": form}).encode()), dtype=torch.uint8)
            for side, size in (("up", (layer.out_features, RANK)), ("down", (RANK, layer.in_features))):
                lora[f"diffusion_model.{path}.lora_{side}.weight"] = torch.empty(size, device="meta").bfloat16()
    metadata = {"config": json.dumps({"transformer": workflow.config})}
    model = on_cuda.write_hollow(folder / f"{name}.safetensors", state, metadata)
    return model, on_cuda.write_hollow(folder / f"{name}-lora.safetensors", lora)


def text_encoder(comfy, gigabytes, folder):
    """A CLIP that is as wide as the encoders of these models, and as large as theirs at this scale."""
    import torch

    config = {"hidden_size": 4096, "intermediate_size": 10240, "num_attention_heads": 32, "projection_dim": 4096}
    config |= {"num_hidden_layers": max(1, round(gigabytes / SCALE / 0.3) - 1)}
    target = comfy.supported_models_base.ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
    options = {"dtype": torch.float16, "clip_l_model_config": config}
    comfy.memory_management.aimdo_enabled = False
    with torch.device("meta"):
        empty = comfy.sd1_clip.SD1ClipModel(device="meta", dtype=torch.float16, model_options=options)
    comfy.memory_management.aimdo_enabled = True
    path = on_cuda.write_hollow(folder / "encoder.safetensors", empty.clip_l.transformer.state_dict())
    return comfy.sd.CLIP(target, state_dict=[comfy.utils.load_torch_file(path)], model_options=options)


def vae(comfy, folder):
    import torch

    sizes = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "resolution": 256}
    config = {**sizes, "z_channels": 16, "double_z": True, "in_channels": 3, "out_ch": 3}
    with torch.device("meta"):
        empty = comfy.ldm.models.autoencoder.AutoencoderKL(ddconfig=config, embed_dim=16).bfloat16()
    path = on_cuda.write_hollow(folder / "vae.safetensors", empty.state_dict())
    return comfy.sd.VAE(comfy.utils.load_torch_file(path))


def measured_here(name, is_placed, folder):
    """Of each run, the seconds in all and those of sampling; and the most that activations took."""
    comfy, workflow = on_cuda.boot(), WORKFLOWS[name]
    import torch

    from hookparallel.comfy import nodes, report

    def sample(model, prompt):
        parts = [torch.zeros(1, *shape) for shape in workflow.latents]
        latent = comfy.nested_tensor.NestedTensor(parts) if parts[1:] else parts[0]
        noise, how = comfy.sample.prepare_noise(latent, 0), (workflow.steps, 1.0, "euler", "simple")
        comfy.sample.sample(model, noise, *how, prompt, prompt, latent, disable_pbar=True, seed=0)

    def timed(node, *args):
        """As the server runs a node."""
        start = fakecuda.counters()["seconds"]
        node(*args)
        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        sys.modules["comfy_aimdo.model_vbar"].vbars_reset_watermark_limits()
        return fakecuda.counters()["seconds"] - start

    with torch.inference_mode():
        models, found = [], {"run": [], "sampling": [], "moved": []}
        for index in range(workflow.denoisers):
            path, lora = denoiser_files(comfy, workflow, folder, index)
            model, lora = comfy.sd.load_diffusion_model(path), comfy.utils.load_torch_file(lora)
            model = comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]
            assert model.patches and model.is_dynamic()
            models.append(nodes.Place().run(model=model)[0] if is_placed else model)
        clip, decoder = text_encoder(comfy, workflow.encoder, folder), vae(comfy, folder)
        prompt = [[torch.zeros(1, *workflow.prompt), {"unprocessed_ltxav_embeds": True}]]
        for run in range(RUNS):
            before = fakecuda.counters()
            others = timed(clip.encode_from_tokens, clip.tokenize(f"prompt {run}"))
            torch.cuda.reset_peak_memory_stats()
            found["sampling"].append(sum(timed(sample, model, prompt) for model in models))
            found["activations"] = torch.cuda.max_memory_allocated()
            others += timed(decoder.decode, torch.zeros(1, 16, 56, 56))  # a fifth of a megapixel
            found["run"].append(others + found["sampling"][-1])
            moved = [count - before.get(key, 0) for key, count in fakecuda.counters().items() if "bytes" in key]
            found["moved"].append(sum(moved) / GB)
    last = is_placed and report(models[-1])
    found["mode"] = last["mode"] if last else "dynamic VRAM"
    return found | {"warnings": [each["message"] for each in last["warnings"]] if last else []}


def measured(name, cards, is_placed):
    """In a new process. ``cards`` are the bytes and the speed of each."""
    cards = ",".join(f"{memory}:{flops}:{LINK}" for memory, flops in cards)
    environment = fakecuda.environment(cards=cards, context=3e8, workspace=8.5e6, dry_above=2e6)
    command = [sys.executable, "-m", "benchmarks.comfy_workflows", name, "--here", "ours" if is_placed else "stock"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed on {cards}:\n{done.stderr[-6000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def compared(name, machines):
    """For each machine, its row and whether its target is met."""
    fixed = DRIVER + measured(name, [(100 * GB, FLOPS)], False)["activations"]
    for machine in machines:
        cards = [(fixed + (gib * 2**30 - fixed) / SCALE, flops) for gib, flops in MACHINES[machine]]
        stock, ours = measured(name, cards[:1], False), measured(name, cards, True)
        run, sampling = (stock[key][-1] / ours[key][-1] for key in ("run", "sampling"))
        is_met = {"12": run >= 1 / 1.02, "16+16": sampling >= 1.7, "24+12": sampling > 1}[machine]
        seconds = [f"{each[key][-1]:.2f}" for key in ("run", "sampling") for each in (stock, ours)]
        first = f"{stock['run'][0] / ours['run'][0]:.2f}"
        notes = "; ".join([ours["mode"], *ours["warnings"], *["MISSED"] * (not is_met)])
        yield (name, machine, *seconds, f"{sampling:.2f}", first, notes), is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(WORKFLOWS))
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=list(MACHINES))
    parser.add_argument("--here", choices=["stock", "ours"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measured_here(options.names[0], options.here == "ours", Path(folder))), flush=True)
        return 0
    from benchmarks import common  # it imports torch, which ComfyUI must be the first to do

    found = [each for name in options.names or WORKFLOWS for each in compared(name, options.machines)]
    header = "Workflow", "Cards (GiB)", "Run, stock (s)", "Run, ours (s)", "Sampling, stock (s)", "Sampling, ours (s)"
    common.print_table((*header, "Sampling speed-up", "First run's speed-up", "Notes"), [row for row, _ in found])
    return int(not all(is_met for _, is_met in found))


if __name__ == "__main__":
    sys.exit(main())
