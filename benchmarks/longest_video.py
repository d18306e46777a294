"""The longest video whose denoising step fits a card, from the peaks of real-size calls on tests/fakecuda."""

import dataclasses
import functools
import subprocess
import sys

import torch
from diffusers import LTX2VideoTransformer3DModel, WanTransformer3DModel

import hookparallel as hp
from benchmarks import common, real_size_models
from hookparallel.model.index import TensorIndex
from tests import fakecuda

CARD = "cuda:0"
CARDS = 8, 12, 16, 24  # GiB
RESERVE = 1 << 30  # for the driver, the display and the kernels' workspaces
SLICES = 16


def wan_inputs(model, frames, height, width):
    return {
        "hidden_states": torch.randn(1, 16, frames, height // 8, width // 8),
        "timestep": torch.ones(1),
        "encoder_hidden_states": torch.randn(1, 512, model.config.text_dim),
    }


def ltx_inputs(model, frames, height, width):
    rows, columns, sound = height // 32, width // 32, frames * 8 * 25 // 24
    prompt = torch.randn(1, 1024, model.config.caption_channels)
    return {
        "hidden_states": torch.randn(1, frames * rows * columns, 128),
        "audio_hidden_states": torch.randn(1, sound, 128),
        "encoder_hidden_states": prompt,
        "audio_encoder_hidden_states": prompt,
        "timestep": torch.ones(1),
        "num_frames": frames,
        "height": rows,
        "width": columns,
        "audio_num_frames": sound,
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """Each class's default configuration is the full-size model."""

    name: str
    cls: type
    inputs: object
    size: tuple[int, int]
    stride: int  # frames of video for each of the latent
    fps: int


FAMILIES = [
    Family("Wan 14B", WanTransformer3DModel, wan_inputs, (720, 1280), 4, 16),
    Family("LTX-2", LTX2VideoTransformer3DModel, ltx_inputs, (1088, 1920), 8, 24),
]


@functools.cache
def peak(family, is_sliced, frames):
    """The bytes of the inputs and activations, for so many latent frames. Two blocks stand for them all."""
    model = real_size_models.empty(lambda: family.cls(num_layers=2))
    with hp.install(model, hp.SequenceParallel({CARD: 1}, slices=SLICES) if is_sliced else CARD):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        given = family.inputs(model, frames, *family.size)
        model(
            **{name: each.to(CARD, torch.bfloat16) if torch.is_tensor(each) else each for name, each in given.items()}
        )
        return torch.cuda.max_memory_allocated() - before


def longest(family, is_sliced, room):
    low, high = (peak(family, is_sliced, frames) for frames in (20, 40))
    frames = int(20 + (room - low) / (high - low) * 20)
    shown = (frames - 1) * family.stride + 1
    return f"{shown:,} ({shown / family.fps:.0f} s)" if frames > 0 else "None"


def rows():
    for family in FAMILIES:
        with torch.device("meta"):
            weights = TensorIndex(family.cls().bfloat16()).spec(lambda region: False).least_bytes
        for is_sliced in (False, True):
            lengths = [longest(family, is_sliced, (size << 30) - RESERVE - weights) for size in CARDS]
            name = f"{family.name}, {family.size[1]} x {family.size[0]}"
            yield name, f"{weights / 1e9:.1f}", "Yes" if is_sliced else "No", *lengths


if __name__ == "__main__":
    if not fakecuda.is_active():
        environment = fakecuda.environment(cards="4e11", dry_above=2e6)
        sys.exit(subprocess.run([sys.executable, "-m", "benchmarks.longest_video"], env=environment).returncode)
    with torch.no_grad():
        common.print_table(("Model", "Weights on the card (GB)", "Slices", *(f"{size} GB" for size in CARDS)), rows())
