"""Step time against the physical limit, in simulated seconds on the virtual GPUs, beside the peers."""

import argparse
import contextlib
import functools
import gc
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

import hookparallel as hp
from benchmarks import common, mmgp_peer
from hookparallel.errors import summary
from tests import vgpu

MODEL_GB, LINK_GB_S, BUDGET_GB, STEPS = 24.48, 9.83, 15, 3
A, B = "vgpu:0", "vgpu:1"
OVERFLOW_SECONDS = (MODEL_GB - BUDGET_GB) / LINK_GB_S


@dataclass(frozen=True)
class Scenario:
    cards: tuple[tuple[float, float], ...]  # GB, and seconds for one sample through the whole model
    request: Callable[[int], object]  # given the budget of a 16 GB card
    limit: float
    target: float
    batch: int = 1
    pinned: bool = True
    p2p: bool = True


def offload(donor):
    return lambda budget: hp.Offload(A, {A: budget, donor: "*"})


def auto(budget):
    return hp.Auto({A: budget, B: budget, "cpu": "*"})


def streamed_pair(budget):
    return hp.Replicate({A: 1, B: 1}, budgets={A: budget, B: budget})


SCENARIOS = {
    "two-cards": Scenario(((16, 1.5), (24, 1.5)), lambda _: hp.Pipeline({A: 55, B: 45}), 1.5, 1.02),
    "ram": Scenario(((16, 1.5),), offload("cpu"), 1.5, 1.02),
    "ram-fast-card": Scenario(((16, 0.5),), offload("cpu"), OVERFLOW_SECONDS, 1.10),
    "ram-unpinned": Scenario(((16, 1.5),), offload("cpu"), 2 * OVERFLOW_SECONDS, 1.10, pinned=False),
    "donor": Scenario(((16, 1.5), (24, 4.5)), offload(B), 1.5, 1.02),
    "donor-broken-link": Scenario(((16, 1.5), (24, 4.5)), offload(B), 1.5, 1.05, p2p=False),
    "batch": Scenario(((32, 1.5), (32, 3.0)), lambda _: hp.Replicate({A: 2, B: 1}), 3.0, 1.02, batch=3),
    "streamed-pair": Scenario(((16, 1.5), (16, 1.5)), streamed_pair, 1.5, 1.05, batch=2),
    "auto-slow-second-card": Scenario(((16, 1.5), (16, 6.0)), auto, 1.5, 1.03),
    "auto-cfg-pair": Scenario(((16, 1.5), (16, 1.5)), auto, 1.5, 1.05, batch=2),
    "one-image": Scenario(((32, 1.5), (32, 1.5)), lambda _: hp.SequenceParallel({A: 1, B: 1}), 0.75, 1.25),
}


def run(scenario, set_up):
    """Step time over the limit, the GB of weights in RAM, and the peak GB. A wrong result or a race raises."""
    gc.collect()
    vgpu.configure()
    model, inputs = common.flux(), common.flux_inputs(A, scenario.batch)
    gb = common.weight_bytes(model) / MODEL_GB
    with torch.inference_mode(), vgpu.measure() as alone:
        expected = common.flux().to(A)(**inputs).sample.cpu()
    gc.collect()
    vgpu.configure(
        *(
            vgpu.Card(size * gb, alone.flops[A] / scenario.batch / time, LINK_GB_S * gb)
            for size, time in scenario.cards
        ),
        pinned=1e12 if scenario.pinned else 0,
        broken_links=() if scenario.p2p else ((0, 1), (1, 0)),
    )
    with set_up(model, gb) or contextlib.nullcontext(), torch.inference_mode():
        for _ in range(2):
            model(**inputs)
        with vgpu.measure() as reading:
            outputs = [model(**inputs).sample.cpu() for _ in range(STEPS)]
        in_ram = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu) / gb
    for output in outputs:
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-4)
    assert not reading.races, reading.races[0]
    return reading.seconds / STEPS / scenario.limit, in_ram, reading.peak[0] / gb


def peers_of(scenario):
    """Each peer's set-ups. A peer may fill its whole card, so the GB that stay on it are tried from the top down."""
    card = scenario.cards[0][0]
    sizes = [MODEL_GB + 1] if card > MODEL_GB else [card - spare / 2 for spare in range(8)]
    accelerate = {
        f"overflow on {to}": {
            size: lambda model, gb, to=to, size=size: common.with_accelerate(model, A, size * gb, to) for size in sizes
        }
        for to in ["cpu", B][: len(scenario.cards)]
    }
    diffusers = {
        f"chosen blocks, {'on a stream' if stream else 'no stream'}": {
            size: lambda model, _, size=size, stream=stream: common.with_diffusers(model, A, size / MODEL_GB, stream)
            for size in sizes
        }
        for stream in (True, False)
    }
    diffusers["every block, on a stream"] = {0: lambda model, _: common.with_diffusers(model, A)}
    peers = {"accelerate": accelerate, "diffusers": diffusers}
    if mmgp_peer.IS_INSTALLED:
        budgets = sizes if card > MODEL_GB else [card + 2, card + 1, *sizes]  # it holds less than its budget
        peers["mmgp"] = {
            "pinned" if scenario.pinned else "pageable": {
                size: lambda model, gb, size=size: mmgp_peer.with_mmgp(model, A, size * gb, scenario.pinned)
                for size in budgets
            }
        }
    return peers


def fullest(scenario, peer, name, by_size):
    """The seconds a step of the fullest size that runs. If none does, the cause is printed."""
    for set_up in by_size.values():
        try:
            return run(scenario, set_up)[0] * scenario.limit
        except (RuntimeError, AssertionError) as error:
            cause = summary(error)
        vgpu.take_races()
    print(f"{peer} ({name}) fails on {scenario.cards}, batch {scenario.batch}: {cause}", flush=True)
    return math.inf


@functools.cache
def best_of_peers(scenario):
    return {
        peer: min(fullest(scenario, peer, *set_up) for set_up in set_ups.items())
        for peer, set_ups in peers_of(scenario).items()
    }


def row(name):
    scenario = SCENARIOS[name]
    ratio, in_ram, peak = run(scenario, lambda model, gb: hp.install(model, scenario.request(int(BUDGET_GB * gb))))
    assert peak < scenario.cards[0][0] - 0.4
    cells = {"Scenario": name, "Limit (simulated s)": scenario.limit, "Target": scenario.target, "hookparallel": ratio}
    for peer, seconds in best_of_peers(replace(scenario, request=None, limit=1, target=0)).items():
        cells[peer] = "fails" if math.isinf(seconds) else seconds / scenario.limit
    return {**cells, "Our GB in RAM": in_ram}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(SCENARIOS))
    rows = [row(name) for name in parser.parse_args().names or SCENARIOS]
    lines = [[cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells.values()] for cells in rows]
    common.print_table(list(rows[0]), lines)
    return int(any(cells["hookparallel"] > cells["Target"] for cells in rows))


if __name__ == "__main__":
    sys.exit(main())
