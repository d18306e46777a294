"""Step time against the physical limit, in simulated seconds on the virtual GPUs, beside accelerate and diffusers."""

import argparse
import gc
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

import hookparallel as hp
from benchmarks import common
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
    """Step time over the limit, and the GB of weights in RAM. A wrong result, a race or an overfull card raises."""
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
    set_up(model, int(BUDGET_GB * gb))
    with torch.inference_mode():
        for _ in range(2):
            model(**inputs)
        with vgpu.measure() as reading:
            outputs = [model(**inputs).sample.cpu() for _ in range(STEPS)]
    in_ram = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu) / gb
    hp.uninstall(model)
    for output in outputs:
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-4)
    assert not reading.races and reading.peak[0] < (scenario.cards[0][0] - 0.4) * gb
    return reading.seconds / STEPS / scenario.limit, in_ram


def best_of(scenario, *set_ups):
    ratios = []
    for set_up in set_ups:
        try:
            ratios.append(run(scenario, set_up)[0])
        except (RuntimeError, AssertionError):
            ratios.append(math.inf)
    return "fails" if math.isinf(min(ratios)) else f"{min(ratios):.2f}"


def row(name):
    scenario = SCENARIOS[name]
    ratio, in_ram = run(scenario, lambda model, budget: hp.install(model, scenario.request(budget)))
    roomy = scenario.cards[0][0] > MODEL_GB
    spare = (scenario.batch - 1) * 0.5 * common.weight_bytes(common.flux()) / MODEL_GB  # it streams whole blocks
    accelerate = [
        lambda model, budget, to=to: common.with_accelerate(model, A, math.inf if roomy else budget - spare, to)
        for to in ["cpu", B][: len(scenario.cards)]
    ]
    diffusers = [lambda model, _, part=part: common.with_diffusers(model, A, part) for part in (0, 13.5 / MODEL_GB)]
    peers = best_of(scenario, *accelerate), best_of(scenario, *diffusers)
    cells = name, f"{scenario.limit:.2f}", f"{scenario.target:.2f}", f"{ratio:.2f}", *peers, f"{in_ram:.1f}"
    return cells, ratio <= scenario.target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(SCENARIOS))
    rows, met = zip(*map(row, parser.parse_args().names or SCENARIOS))
    header = "Scenario", "Limit (simulated s)", "Target", "hookparallel", "accelerate", "diffusers", "Our GB in RAM"
    common.print_table(header, rows)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
