"""A video whose activations alone do not fit the card, under Auto. Seconds are simulated."""

import gc
import logging
import sys

import torch
from diffusers import WanTransformer3DModel

import hookparallel as hp
from benchmarks import common
from tests import vgpu

A = "vgpu:0"
HIDDEN = 8192 * 64 * 2  # the bytes of one hidden state
# The cards, as parts of the plain call's memory; and the target for the time, if there is one.
CASES = [((0.62,), 1.15), ((0.62, 0.40), 0.70), ((0.53,), None), ((0.33,), None)]


def wan():
    """So narrow that its weights hardly count, with the full-size model's proportions."""
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 176, "text_dim": 64, "freq_dim": 32}
    model = WanTransformer3DModel(in_channels=1, out_channels=1, num_layers=2, rope_max_seq_len=64, **sizes)
    return model.bfloat16().eval()


@torch.inference_mode()
def step(model):
    torch.manual_seed(1)
    video, text = (torch.randn(shape).to(A, torch.bfloat16) for shape in ((1, 1, 8, 64, 64), (1, 8, 64)))
    with vgpu.measure() as reading:
        return model(video, torch.tensor([500], device=A), text).sample.float().cpu(), reading


def timed(parts, expected, alone):
    """Of the first call and the third, over the plain call's."""
    gc.collect()
    vgpu.configure(*(vgpu.Card(part * alone.peak[0], alone.flops[A], 40 * HIDDEN) for part in parts))
    budgets = dict.fromkeys([*(f"vgpu:{index}" for index in range(len(parts))), "cpu"], "*")
    with hp.install(model := wan(), hp.Auto(budgets)):
        steps = [step(model) for _ in range(3)]
    for output, reading in steps:
        torch.testing.assert_close(output, expected, rtol=0.03, atol=0.03)
        assert not reading.races
    return steps[0][1].seconds, steps[2][1].seconds


def main():
    logging.getLogger("hookparallel").setLevel(logging.ERROR)
    (expected, alone), rows, is_missed = step(wan().to(A)), [], False
    for parts, target in CASES:
        try:
            first, later = timed(parts, expected, alone)
            cells = f"{first:.2f}", f"{later:.2f}"
        except torch.OutOfMemoryError:
            later, cells = float("inf"), ("Out of memory",) * 2
        is_missed |= target is not None and later > target
        rows.append((" and ".join(f"{part:.2f}" for part in parts), *cells, f"{target:.2f}" if target else ""))
    common.print_table(("Cards", "First call", "Later calls", "Target"), rows)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
