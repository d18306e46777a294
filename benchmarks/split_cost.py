"""The host's CPU time for one step of a 57-block Flux whose tensors are tiny, unsplit and under each split."""

import gc
import sys
import time

import torch

import hookparallel as hp
from benchmarks import common
from tests import vgpu  # noqa: F401 - registers the devices

A, B = "vgpu:0", "vgpu:1"
TOKENS, ROUNDS = (16, 11), 15
TOKEN_SPLIT, TARGET = "Token split, two cards", 3.5
SET_UPS = {
    "Unplaced": None,
    TOKEN_SPLIT: hp.SequenceParallel({A: 1, B: 1}),
    "Four slices, one card": hp.SequenceParallel({A: 1}, slices=4),
    "Batch split, two cards": hp.Replicate({A: 1, B: 1}),
    "Batch split, by replicas": hp.Replicate(
        {A: 1, B: 1}, per_row=["hidden_states", "encoder_hidden_states", "pooled_projections", "timestep"]
    ),
    "Two micro-batches": hp.Pipeline({A: 1, B: 1}, micro_batches=2),
}


@torch.inference_mode()
def seconds(models):
    """The best round of each, taken in turns so that all see the same load on the machine."""
    best = dict.fromkeys(models, float("inf"))
    gc.collect()
    gc.freeze()
    for _ in range(ROUNDS):
        for name, model in models.items():
            inputs = common.flux_inputs(A, 2 if "batch" in name.lower() else 1, tokens=TOKENS)
            start = time.process_time()
            model(**inputs)
            best[name] = min(best[name], time.process_time() - start)
    return best


def main():
    torch.set_num_threads(1)
    models = {name: common.flux() for name in SET_UPS}
    for name, placement in SET_UPS.items():
        hp.install(models[name], placement, strict=True) if placement else models[name].to(A)
    found = seconds(models)
    ratios = {name: each / found["Unplaced"] for name, each in found.items()}
    rows = [(name, f"{1000 * found[name]:.0f}", f"{ratio:.1f}") for name, ratio in ratios.items()]
    common.print_table(("Set-up", "CPU time (ms)", "Over unplaced"), rows)
    return int(ratios[TOKEN_SPLIT] > TARGET)


if __name__ == "__main__":
    sys.exit(main())
