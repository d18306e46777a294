"""A full-size Flux of random weights on this machine's cards, beside a resident model, accelerate and diffusers."""

import argparse
import gc
import importlib
import statistics
import sys
import time

import torch

import hookparallel as hp
from benchmarks import common
from hookparallel.devices import backend
from hookparallel.errors import summary

DEADLINE, STEPS = 400, 3  # no row starts after this many seconds, so that the run ends within eight minutes


class Bench:
    def __init__(self, virtual, depth):
        self.sizes, self.tokens = (common.SMALL, (85, 11)) if virtual else (common.FULL_SIZE, (4096, 512))
        self.dtype = torch.float32 if virtual else torch.bfloat16
        self.blocks = round(19 * depth), round(38 * depth)
        self.nbytes = common.weight_bytes(self._skeleton())
        self.expected = {}

    def _skeleton(self):
        with torch.device("meta"):
            return torch.nn.Module.to(common.flux(self.sizes, *self.blocks), self.dtype)  # diffusers' own warns

    def build(self):
        """Drawing twelve billion numbers would take a minute, so each weight is a stretch of one pool."""
        model = self._skeleton().to_empty(device="cpu")
        largest = max(weight.numel() for weight in model.parameters())
        pool = torch.randn(largest + 4096, generator=torch.Generator().manual_seed(0)).mul_(0.01).to(self.dtype)
        for index, weight in enumerate(model.parameters()):
            weight.view(-1).copy_(pool[index : index + weight.numel()])
        return model

    def measure(self, set_up, lead, batch):
        """Set-up seconds, seconds a step, peak GB on the first card, and the difference from the first row's output."""
        model, inputs = self.build(), common.flux_inputs(lead, batch, self.sizes, self.tokens, self.dtype)
        began = time.perf_counter()
        set_up(model)
        setting_up, times = time.perf_counter() - began, []
        try:
            with torch.inference_mode():
                for _ in range(2 + STEPS):
                    backend.synchronize(lead)
                    backend.peak_memory(lead, restart=True)
                    start = backend.now(lead, timed=True)
                    output = model(**inputs).sample.float().cpu()
                    times.append(backend.now(lead, timed=True).seconds_since(start))
            peak = backend.peak_memory(lead)
        finally:
            hp.uninstall(model)
        expected = self.expected.setdefault(batch, output)
        error = float((output - expected).norm() / expected.norm())
        return setting_up, statistics.median(times[2:]), peak / self.nbytes, error


def contenders(cards, budget, nbytes):
    """Each has a name, a batch and a set-up. The first of each batch is the reference for the rest."""
    lead, *others = cards

    def ours(request):
        return lambda model: hp.install(model, request)

    yield "resident", 1, lambda model: model.to(lead)
    yield "hookparallel, overflow in RAM", 1, ours(hp.Offload(lead, {lead: budget, "cpu": "*"}))
    yield "accelerate, overflow in RAM", 1, lambda model: common.with_accelerate(model, lead, 0.95 * budget, "cpu")
    yield "diffusers, overflow in RAM", 1, lambda model: common.with_diffusers(model, lead, 0.9 * budget / nbytes)
    for second in others[:1]:
        shares, budgets = {lead: 1, second: 1}, {lead: budget, second: "*"}
        yield "hookparallel, pipeline", 1, ours(hp.Pipeline(shares, budgets=budgets))
        yield "accelerate, pipeline", 1, lambda model, to=second: common.with_accelerate(model, lead, budget, to)
        yield "hookparallel, donor", 1, ours(hp.Offload(lead, {**budgets, "cpu": "*"}))
        yield "hookparallel, token split", 1, ours(hp.SequenceParallel(shares, budgets=budgets))
        yield "hookparallel, overflow in RAM", 2, ours(hp.Offload(lead, {lead: budget, "cpu": "*"}))
        yield "hookparallel, batch split", 2, ours(hp.Replicate(shares, budgets=budgets))
    yield "hookparallel, auto", 1, ours(hp.Auto({**dict.fromkeys(cards, "*"), lead: budget, "cpu": "*"}))
    yield "diffusers, every block streamed", 1, lambda model: common.with_diffusers(model, lead)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", type=int, default=0, help="rehearse at a small size on this many virtual GPUs")
    parser.add_argument("--depth", type=float, default=1, help="the part of the blocks to keep, for under 64 GB of RAM")
    options, began, failures = parser.parse_args(), time.monotonic(), []
    if options.virtual:
        vgpu = importlib.import_module("tests.vgpu")
        vgpu.configure(*[vgpu.Card(1e9, 1e9, 6e6)] * vgpu.COUNT)
    cards = backend.accelerators()[: options.virtual or None]
    if not cards:
        parser.error("there is no GPU; rehearse with --virtual 2")
    bench, lead = Bench(options.virtual, options.depth), torch.device(cards[0])
    budget = int(min(0.6 * bench.nbytes, 0.7 * backend.memory(lead)[0]))

    def rows():
        for name, batch, set_up in contenders(cards, budget, bench.nbytes):
            if time.monotonic() - began > DEADLINE:
                yield name, batch, "out of time"
                continue
            try:
                setting_up, step, peak, error = bench.measure(set_up, lead, batch)
                yield (
                    name,
                    batch,
                    f"{step:.3f}",
                    f"{setting_up:.1f}",
                    f"{peak:.0%}",
                    f"{error:.0e}" if error else "none",
                )
                failures.extend([name] if name.startswith("hookparallel") and not error < 0.04 else [])
            except RuntimeError as problem:
                yield name, batch, summary(problem)[:80]
                failures.extend([name] if name.startswith("hookparallel") else [])
            gc.collect()
            backend.release_caches()

    names = ", ".join(backend.label(torch.device(card)) for card in cards)
    print(f"{names}; torch {torch.__version__}; {bench.nbytes / 1e9:.3g} GB model, {budget / 1e9:.3g} GB budget\n")
    seconds = "simulated s" if options.virtual else "s"
    header = "Set-up", "Batch", f"Step ({seconds})", "Setting up (s)", "First card's peak, of model", "Difference"
    common.print_table(header, rows())
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
