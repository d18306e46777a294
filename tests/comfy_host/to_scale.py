"""ComfyUI's real memory manager over cards and models of real proportions. ``GB`` bytes stand for one gigabyte."""

import contextlib
import mmap
import types
from unittest import mock

import torch

from tests.comfy_host import families
from tests.comfy_host.boot import boot
from tests.support.rig import A, allocated, vgpu

GB = 850_000
LINK = 9.83 * GB
_TOKENS = 3  # of a prompt, in proportion to the few of a latent
# The changes that give each family this many gigabytes.
SIZES = {
    ("flux", 24): {"depth": 19, "depth_single_blocks": 38},
    ("flux", 13.8): {"depth": 11, "depth_single_blocks": 20},
    ("wan", 13.8): {"dim": 64, "ffn_dim": 192, "num_layers": 49},
}


@contextlib.contextmanager
def machine(*cards, flops=1e9, reserve=0.4, pinned=100):
    """Cards of so many gigabytes, under an NVIDIA user's settings."""
    management, query, taken = boot().model_management, torch.accelerator.get_memory_info, allocated(collect=True)
    sizes = [size * GB for size in (*cards, 0, 0, 0)]
    vgpu.configure(*(vgpu.Card(before + size, flops, LINK) for before, size in zip(taken, sizes)))

    def memory_info(device):  # what other tests have left on a card is no part of it
        return query(device)[0], int(sizes[torch.device(device).index])

    settings = {
        "vram_state": management.VRAMState.NORMAL_VRAM,
        "lowvram_available": True,
        "MIN_WEIGHT_MEMORY_RATIO": 0.0,
        "EXTRA_RESERVED_VRAM": reserve * GB,
        "MAX_PINNED_MEMORY": pinned * GB if pinned else -1,
        "minimum_inference_memory": lambda: (0.8 + reserve) * GB,
        "pin_memory": lambda tensor: False,  # its own needs CUDA
    }
    with mock.patch.multiple(management, **settings), mock.patch("torch.accelerator.get_memory_info", memory_info):
        try:
            yield management
        finally:
            management.unload_all_models()
    vgpu.configure()


def take_room(layer, gigabytes):
    """For each row, the layer then allocates so much."""
    layer.register_forward_hook(lambda _, args, y: y + y.new_zeros(len(y) * int(gigabytes * GB) // 4)[0])


def announce(patcher, gigabytes):
    patcher.model.memory_required = lambda shape, **_: shape[0] * gigabytes * GB


def denoiser(name, size, room=1.0, announced=None, device=A):
    """Its activations take ``room`` for each row, and ComfyUI expects ``announced``."""
    patcher = families.build(name, device, **SIZES[name, size])
    network = patcher.model.diffusion_model
    take_room(network.single_blocks[1].linear2 if name == "flux" else network.blocks[1].ffn, 0.85 * room)
    announce(patcher, announced or room)
    return patcher


@torch.inference_mode()
def text_encoder(size, device=A):
    comfy = boot()
    target = comfy.supported_models_base.ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
    layers = round(size * GB / 200_000)
    config = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": layers}
    config["max_position_embeddings"] = _TOKENS
    options = {"load_device": torch.device(device), "offload_device": families.CPU, "initial_device": families.CPU}
    clip = comfy.sd.CLIP(target, model_options={**options, "dtype": torch.float32, "clip_l_model_config": config})
    embeddings = clip.cond_stage_model.clip_l.transformer.text_model.embeddings
    embeddings.token_embedding = type(embeddings.token_embedding)(64, 64)
    families.filled(clip.cond_stage_model)
    return clip


@torch.inference_mode()
def encode(clip, prompt=0):
    return clip.encode_from_tokens({"l": [[((prompt + index) % 64, 1.0) for index in range(_TOKENS)]]})


@torch.inference_mode()
def vae(device=A):
    """Decoding takes 4 GB."""
    sizes = {"ch": 32, "ch_mult": [1], "num_res_blocks": 0, "attn_resolutions": [], "resolution": 8, "z_channels": 4}
    config = {"params": {"embed_dim": 4, "ddconfig": {**sizes, "double_z": True, "in_channels": 3, "out_ch": 3}}}
    with mock.patch("logging.warning"):  # of the weights that it lacks until it is filled
        found = boot().sd.VAE({}, torch.device(device), config, torch.float32)
    take_room(families.filled(found.first_stage_model).decoder.conv_in, 4)
    found.memory_used_decode = lambda shape, dtype: 4.25 * GB
    found.decode_tiled_ = None  # ComfyUI would hide running out of memory by decoding in tiles
    return found


@torch.inference_mode()
def decode(found, latent):
    return found.decode(latent.flatten()[:16].view(1, 4, 2, 2))


class _ReadOnlyMapping:
    """As comfy-aimdo maps a file."""

    def __init__(self, path):
        with open(path, "rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.size = len(self._mapping)

    def get(self):
        import numpy

        return numpy.frombuffer(self._mapping, numpy.uint8).ctypes.data

    def get_file_handle(self):
        return None


@contextlib.contextmanager
def dynamic_vram():
    """ComfyUI's default on NVIDIA, with its real patcher class. Only comfy-aimdo, which needs a driver, is replaced."""
    comfy = boot()
    import comfy_aimdo.model_mmap

    with (
        mock.patch.object(comfy.memory_management, "aimdo_enabled", True),
        mock.patch.object(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcherDynamic),
        mock.patch.object(comfy.model_management, "get_torch_device", lambda: torch.device(A)),
        mock.patch.object(comfy_aimdo.model_mmap, "ModelMMAP", _ReadOnlyMapping),
        mock.patch.object(comfy_aimdo.host_buffer, "HostBuffer", lambda *_: types.SimpleNamespace(size=0)),
    ):
        yield
