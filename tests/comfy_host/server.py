"""ComfyUI's real server on loopback, with a clone of this repository in its custom_nodes."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.comfy_host import families

ROOT = Path(__file__).parents[2]
ON_VIRTUAL_GPUS = sys.executable, "-m", "tests.comfy_host.boot", "--cpu"
TEST_NODES = """
import pathlib
import time

import folder_paths
import torch
from tests.comfy_host import boot, families, to_scale

boot.boot()


class Inputs:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "CONDITIONING", "LATENT", "CLIP"), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})

    def run(self):
        latent = {"samples": torch.zeros(1, *families.FAMILIES["flux"][2])}
        return families.conditioning("flux", 2), families.conditioning("flux", 3), latent, families.text_encoder("cpu")


class Values:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"optional": {"latent": ("LATENT",), "text": ("CONDITIONING",)}})

    def run(self, latent=None, text=None):
        return {"ui": {"values": (latent["samples"] if latent else text[0][0]).flatten().tolist()}}


class Others:
    RETURN_TYPES, FUNCTION = ("VAE", "CONTROL_NET"), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})

    def run(self):
        return to_scale.vae("cpu"), families.controlnet("flux")


class Use:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {"vae": ("VAE",), "control": ("CONTROL_NET",)}})

    def run(self, vae, control):
        image = to_scale.decode(vae, torch.arange(16.0))
        return {"ui": {"values": image.flatten().tolist(), "devices": [str(vae.device), str(control.load_device)]}}


class Parts:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    INPUT_TYPES = classmethod(lambda cls: {"required": {}, "optional": {"clip": ("CLIP",), "vae": ("VAE",)}})

    def run(self, clip=None, vae=None):
        if clip:
            result = clip.encode_from_tokens(clip.tokenize("a lighthouse"))
        else:
            result = vae.decode(torch.ones(1, vae.latent_channels, 2, 2))
        device = next((clip or vae).patcher.model.parameters()).device
        return {"ui": {"values": result.flatten().tolist(), "device": [str(device)]}}


class Cards:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "megabytes": ("INT", {"max": 10**6})}})

    def run(self, model, megabytes):
        to_scale.vgpu.configure(*[to_scale.vgpu.Card(megabytes * 1e6)] * 2)
        return (model,)


class LoadFor:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": dict.fromkeys(["name", "device", "session"], ("STRING",))})

    def run(self, name, device, session):
        patcher = families.loaded(folder_paths.get_full_path("diffusion_models", name))
        patcher.load_device = torch.device(device)  # under --cpu, ComfyUI's own loader never names a card
        return (patcher,)


class Wait:
    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",), "for_file": ("STRING",)}})

    def run(self, model, for_file):
        deadline = time.monotonic() + 120
        while not pathlib.Path(for_file).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return (model,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (Cards, LoadFor, Inputs, Values, Others, Use, Parts, Wait)}
"""


class Server:
    def __init__(self, base, more_flags, command=ON_VIRTUAL_GPUS, environment=None):
        self.base = base
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        flags = [
            *("--use-pytorch-cross-attention", "--disable-api-nodes", "--listen", "127.0.0.1"),
            *("--port", str(self.port), "--base-directory", base),
            *("--database-url", f"sqlite:///{base}/user/db.sqlite"),
            *more_flags,
        ]
        self.console = base / "console.txt"
        with self.console.open("w") as console:
            self.process = subprocess.Popen(
                [*command, *flags], cwd=base / "only tests", env=environment, stdout=console, stderr=console
            )

    def ask(self, path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", body and json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return json.load(reply)

    def wait_for(self, path):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if answer := self.ask(path):
                    return answer
            except OSError:
                pass
            time.sleep(0.1)
        pytest.fail(self.console.read_text()[-3000:])

    def outcome(self, **nodes):
        graph = {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}
        job = self.ask("/prompt", {"prompt": graph})["prompt_id"]
        return self.wait_for(f"/history/{job}")[job]

    def run(self, **nodes):
        done = self.outcome(**nodes)
        assert done["status"]["status_str"] == "success", self.console.read_text()[-3000:]
        return done["outputs"]

    def sample(self, model, **nodes):
        settings = {"seed": 0, "steps": 2, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
        wires = {"model": ["lora", 0], "positive": ["in", 0], "negative": ["in", 1], "latent_image": ["in", 2]}
        outputs = self.run(
            **nodes,
            **{"in": ("Inputs", {})},
            load=("UNETLoader", {"unet_name": "flux.safetensors", "weight_dtype": "default"}),
            lora=("LoraLoaderModelOnly", {"model": [model, 0], "lora_name": "lora.safetensors", "strength_model": 1}),
            sampler=("KSampler", {**settings, **wires}),
            values=("Values", {"latent": ["sampler", 0]}),
            report=("HookParallelReport", {"model": ["lora", 0], "after": ["sampler", 0]}),
        )
        return torch.tensor(outputs["values"]["values"]), outputs["report"]["text"][0]


def clone(target):
    """The files that git would give, as they are now."""
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(None, listed.decode().split("\0")):
        if (ROOT / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name)


@contextlib.contextmanager
def serving(base, prepare=lambda base: None, flags=(), **process):
    for folder in ("diffusion_models", "loras", "vae", "checkpoints", "text_encoders"):
        (base / "models" / folder).mkdir(parents=True)
    (base / "user").mkdir()
    clone(base / "custom_nodes" / "my-clone.v2")
    # The server needs the virtual GPUs, and must find the library in the clone alone.
    shutil.copytree(ROOT / "tests", base / "only tests" / "tests")
    (base / "custom_nodes/test_nodes.py").write_text(TEST_NODES)
    model = families.loaded(families.flux_file(base / "models/diffusion_models/flux.safetensors"))
    save_file(families.lora_weights(model), base / "models/loras/lora.safetensors")
    prepare(base)
    running = Server(base, flags, **process)
    try:
        running.wait_for("/system_stats")
        yield running
    finally:
        running.process.kill()
        running.process.wait()
