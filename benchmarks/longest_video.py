"""The longest video whose denoising step fits a card. Calculated from traced shapes: nothing is computed."""

import dataclasses
import functools

import torch
from diffusers import LTX2VideoTransformer3DModel, WanTransformer3DModel
from hookparallel.hooks.parallel.sequence import attention, probe, slices, tracing

from benchmarks import common
from hookparallel.model import shape_trace
from hookparallel.model.index import TensorIndex
from hookparallel.utils.arguments import as_call, by_name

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
    narrow: dict  # what makes it small enough to trace with real values
    inputs: object
    size: tuple[int, int]
    stride: int  # frames of video for each of the latent
    fps: int


ONE_HEAD = {"num_attention_heads": 1, "num_layers": 1}
LTX_NARROW = {**ONE_HEAD, "audio_num_attention_heads": 1, "cross_attention_dim": 128, "audio_cross_attention_dim": 64}
FAMILIES = [
    Family("Wan 14B", WanTransformer3DModel, {**ONE_HEAD, "ffn_dim": 64}, wan_inputs, (720, 1280), 4, 16),
    Family("LTX-2", LTX2VideoTransformer3DModel, LTX_NARROW, ltx_inputs, (1088, 1920), 8, 24),
]


def forward_of(block, positional):
    def forward(arguments):
        args, kwargs = as_call(arguments, positional)
        return block.forward(*args, **kwargs)

    return forward


@functools.cache
def traced_cuts(family):
    def trace(block, args, kwargs):
        given, hints = by_name(block, args, kwargs), tracing.Hints({}, (), ())
        tried = probe.Probe(forward_of(block, len(args)), given, (), lambda: True, is_quantized=False)
        found.append(tracing.trace(tried, tracing.guesses(slices.tensors_by_path(given), hints), 1e-4, lambda _: 0))

    model, found = family.cls(**family.narrow).eval(), []
    next(iter(common.blocks_of(model).values())).register_forward_pre_hook(trace, with_kwargs=True)
    model(**family.inputs(model, 3, 640, 640))
    return found[0]


def in_slices(block, traced):
    """As the library's hooks do it."""

    def before(block, args, kwargs):
        given = by_name(block, args, kwargs)
        tokens = given["hidden_states"].shape[1]
        rounds = slices.rounds_of([tokens], SLICES)
        calls.append(slices.SlicedCall(given, dataclasses.replace(traced, tokens=tokens), rounds, None, False))
        redirect.switch(True)
        return as_call(calls[0].start(forward_of(block, len(args))), len(args))

    def after(block, args, output):
        redirect.switch(False)
        return calls.pop().finish(output, slices.Whole.done)

    calls, redirect = [], attention.Redirect(lambda *args: calls[0].attend(*args), lambda: True)
    block.register_forward_pre_hook(before, with_kwargs=True)
    block.register_forward_hook(after)


@functools.cache
def peak(family, is_sliced, frames):
    """The bytes of the inputs and activations, for so many latent frames. Two blocks stand for them all."""
    traced, counting = traced_cuts(family), shape_trace.Counting()
    with torch.device("meta"):
        model = family.cls(num_layers=2).eval().bfloat16()
        given = family.inputs(model, frames, *family.size)
    for block in common.blocks_of(model).values() if is_sliced else ():
        in_slices(block, traced)
    with counting:
        model(**{name: value.bfloat16() if torch.is_tensor(value) else value for name, value in given.items()})
    return counting.ledger.peak


def longest(family, is_sliced, room):
    low, high = (peak(family, is_sliced, frames) for frames in (20, 40))
    frames = int(20 + (room - low) / (high - low) * 20)
    while frames > 0 and peak(family, is_sliced, frames) > room:
        frames -= 1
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
    with torch.no_grad():
        common.print_table(("Model", "Weights on the card (GB)", "Slices", *(f"{size} GB" for size in CARDS)), rows())
