"""Auto, with no hints, against hand-picked strategies on seeded virtual machines. Seconds are simulated."""

import argparse
import copy
import gc
import itertools
import logging
import math
import random
import sys

import torch

import hookparallel as hp
from benchmarks import common
from tests import vgpu

MODEL_GB = 24.48
PER_ROW = ["hidden_states", "encoder_hidden_states", "pooled_projections", "timestep"]


def machine(seed, gb, flops):
    """One to four cards that take 0.5 to 4 seconds a sample, and a batch. The slower links are x4 slots."""
    rng = random.Random(seed)
    cards = [
        vgpu.Card(rng.choice([8, 12, 16, 24, 32]) * gb, flops / rng.uniform(0.5, 4), rng.choice([3, 6, 12, 24]) * gb)
        for _ in range(1 + seed % 4)
    ]
    return {f"vgpu:{index}": card for index, card in enumerate(cards)}, rng.randint(1, 4)


def pace(shares, speeds):
    """The flops of cards that share the work so."""
    return sum(shares.values()) / max(share / speeds[name] for name, share in shares.items())


def hand_picked(cards, batch, activations, model_bytes):
    """What an expert would try, knowing the speeds and the activations' size; each with the most flops it can reach."""
    budgets = {name: int(card.memory - 1.2 * activations) for name, card in cards.items()}
    fastest = sorted(cards, key=lambda name: -cards[name].flops)
    for lead in fastest:
        for donors in [[], *([name] for name in fastest if name != lead)]:
            yield hp.Offload(lead, {**{name: budgets[name] for name in [lead, *donors]}, "cpu": "*"}), cards[lead].flops
    for group in (group for size in range(len(cards), 1, -1) for group in itertools.combinations(fastest, size)):
        own, speeds = {name: budgets[name] for name in group}, {name: cards[name].flops for name in group}
        ahead = itertools.accumulate(own.values(), initial=0)
        fastest_first = {name: min(own[name], max(0, model_bytes - taken)) for name, taken in zip(group, ahead)}
        between = {name: speeds[name] / sum(speeds.values()) + own[name] / sum(own.values()) for name in group}
        nearly_even = {name: speed**0.7 for name, speed in speeds.items()}
        for rows in itertools.product(range(1, batch), repeat=len(group)):
            if sum(rows) == batch:
                shares = dict(zip(group, rows))
                yield hp.Replicate(shares, budgets=own, per_row=PER_ROW), pace(shares, speeds)
        for shares in (speeds, between, own) if batch > 1 else ():
            request = hp.Pipeline(shares, budgets=own, micro_batches=batch, per_row=PER_ROW)
            yield request, min(pace(shares, speeds) * 1.05, batch * speeds[group[0]])
        for shares in (speeds, nearly_even):
            yield hp.SequenceParallel(shares, budgets=own), pace(shares, speeds)
        for shares in (fastest_first, speeds):
            yield hp.Pipeline(shares, budgets=own), speeds[group[0]]


@torch.inference_mode()
def step(pristine, request, batch, expected, calls):
    """The last call's time, and the placement that served it."""
    with hp.install(model := copy.deepcopy(pristine), request) as installation:
        for _ in range(calls):
            inputs = common.flux_inputs(installation.placement.where("")[0], batch)
            with vgpu.measure() as reading:
                output = model(**inputs).sample.cpu()
        torch.testing.assert_close(output, expected, rtol=0, atol=1e-4)
        assert not reading.races
        return reading.seconds, installation.placement


def row(seed, pristine):
    def alone(batch):
        gc.collect()
        vgpu.configure()
        model, inputs = copy.deepcopy(pristine).to("vgpu:0"), common.flux_inputs("vgpu:0", batch)
        with torch.inference_mode(), vgpu.measure() as reading:
            return model(**inputs).sample.cpu(), reading

    model_bytes = common.weight_bytes(pristine)
    cards, batch = machine(seed, model_bytes / MODEL_GB, alone(1)[1].flops["vgpu:0"])
    expected, reading = alone(batch)
    has_p2p = seed // 4 % 2 == 0
    vgpu.configure(*cards.values(), broken_links=() if has_p2p else tuple(itertools.permutations(range(4), 2)))
    seconds, placement = step(pristine, hp.Auto(dict.fromkeys([*cards, "cpu"], "*")), batch, expected, calls=3)
    best = math.inf, ""
    requests = hand_picked(cards, batch, reading.peak[0] - model_bytes, model_bytes)
    for request, flops in sorted(requests, key=lambda pair: -pair[1]):
        if reading.flops["vgpu:0"] / flops >= min(best[0], seconds if best[1] else math.inf):
            break
        try:
            best = min(best, (step(pristine, request, batch, expected, calls=2)[0], type(request).__name__))
        except (hp.HookParallelError, torch.OutOfMemoryError):
            gc.collect()
    ratios = seconds / best[0], placement.prediction.seconds / seconds
    cells = (
        seed,
        f"{len(cards)}{'' if has_p2p else ', no P2P'}",
        batch,
        placement.prediction.choice,
        f"{seconds:.2f}",
        best[1],
    )
    return (*cells, *(f"{ratio:.3f}" for ratio in ratios)), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=range(32))
    logging.getLogger("hookparallel").setLevel(logging.ERROR)  # many hand-picked strategies earn a warning
    torch.set_num_threads(1)
    pristine, ratios = common.flux(double=10, single=20), []

    def rows():
        for seed in parser.parse_args().seeds:
            cells, found = row(seed, pristine)
            ratios.append(found)
            yield cells

    header = "Seed", "Cards", "Batch", "Auto's choice", "Step", "Best by hand", "Over best", "Predicted over measured"
    common.print_table(header, rows())
    over_best, predicted = zip(*ratios)
    print(f"\nOver best: {min(over_best):.3f} to {max(over_best):.3f}.", end=" ")
    print(f"Predicted over measured: {min(predicted):.3f} to {max(predicted):.3f}.")
    return int(max(over_best) > 1.05 or max(abs(ratio - 1) for ratio in predicted) > 0.1)


if __name__ == "__main__":
    sys.exit(main())
