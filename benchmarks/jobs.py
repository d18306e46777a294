"""Whole diffusers pipelines against the physical limit, in simulated seconds on the virtual GPUs, beside diffusers."""

import argparse
import functools
import gc
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch

import hookparallel as hp
from benchmarks import common
from hookparallel.errors import summary
from tests import vgpu
from tests.support import pipelines

A, LINK_GB_S = "vgpu:0", 9.83
PROMPTS = "a red fox", "a green boat", "a fox at dawn", "a boat at dusk"  # the last two are timed


def flux():
    """24.5 GB of transformer, 9.2 GB of T5, and a VAE whose decoding needs 4 GB."""
    return pipelines.flux(19, 38, pipelines.t5_sizes(24, 512), pipelines.clip(4), pipelines.image_vae((8, 8, 16, 16)))


def wan():
    """Two transformers of 14.3 GB that take turns, and a text encoder of 6.8 GB."""
    return pipelines.wan(40, pipelines.t5_sizes(24, 160))


@dataclass(frozen=True)
class Job:
    build: Callable[[], object]
    side: int
    transformer_gb: float
    seconds: float  # on one card that holds everything
    cards: tuple[float, ...]  # GB
    target: float


JOBS = {
    "flux": Job(flux, 144, 24.48, 7.0, (16,), 1.12),
    "flux-8gb": Job(flux, 144, 24.48, 14.0, (8,), 1.06),
    "wan": Job(wan, 96, 14.3, 14.0, (16,), 1.03),
    "flux-two-cards": Job(flux, 144, 24.48, 7.0, (24, 24), 1.50),
}
PEERS = {
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device=A),
    "sequential offload": lambda pipe: pipe.enable_sequential_cpu_offload(device=A),
    "group offload by layer": lambda pipe: pipe.enable_group_offload(
        torch.device(A), offload_type="leaf_level", use_stream=True, record_stream=True
    ),
}


def timed(job, pipe):
    with vgpu.measure() as reading:
        results = [pipelines.run(pipe, prompt, job.side, steps=4) for prompt in PROMPTS[2:]]
    return results, reading


@functools.cache
def reference(build, side):
    """The results on one large card, the flops of one job, and the transformer's bytes."""
    vgpu.configure()
    pipe = pipelines.built(build).to(A)
    results, reading = timed(Job(build, side, 0, 0, (), 0), pipe)
    return results, reading.flops[A] / 2, common.weight_bytes(pipe.transformer)


def ratio(name, label, set_up):
    """The time of a job over the limit. The two jobs before the timed ones must succeed too."""
    job = JOBS[name]
    expected, flops, nbytes = reference(job.build, job.side)
    gc.collect()
    pipe, gb = pipelines.built(job.build), nbytes / job.transformer_gb
    cards = [vgpu.Card(size * gb, flops / job.seconds, LINK_GB_S * gb) for size in job.cards]
    vgpu.configure(*cards, *[vgpu.Card(0)] * (vgpu.COUNT - len(cards)))
    try:
        set_up(pipe)
        for prompt in PROMPTS[:2]:
            pipelines.run(pipe, prompt, job.side, steps=4)
        results, reading = timed(job, pipe)
        torch.testing.assert_close(results, expected, rtol=0, atol=0 if len(cards) == 1 else 1e-3)
        assert not reading.races, reading.races[0]
    except (RuntimeError, AssertionError) as error:
        print(f"{label} fails on {name}: {summary(error)}", flush=True)
        return math.inf
    return reading.seconds / 2 / (job.seconds / len(cards))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(JOBS))
    diffusers.logging.set_verbosity_error()
    rows, met = [], True
    for name in parser.parse_args().names or JOBS:
        request = hp.Auto({**{f"vgpu:{index}": "*" for index in range(len(JOBS[name].cards))}, "cpu": "*"})
        set_ups = {"hookparallel": functools.partial(hp.install, placement=request), **PEERS}
        ratios = [ratio(name, *set_up) for set_up in set_ups.items()]
        rows.append((name, JOBS[name].target, *("fails" if math.isinf(each) else f"{each:.3f}" for each in ratios)))
        met &= ratios[0] <= JOBS[name].target
    common.print_table(("Job", "Target", "hookparallel", *PEERS), rows)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
