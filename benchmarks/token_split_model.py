"""When a token split pays: the cost model's speed-up over one card, for full-size Flux. Nothing is measured."""

import torch

from benchmarks import common
from hookparallel.model.index import TensorIndex
from hookparallel.placement.machine import described
from hookparallel.placement.solver.cost_model import Costs, Workload

FLOPS = 1e14
LINKS = {"1 Gbit Ethernet": 0.12, "10 Gbit Ethernet": 1.2, "PCIe 4 x4": 6, "PCIe 4 x16": 24, "NVLink": 200}
TOKENS = 4_096, 32_768
CARDS = 2, 4


def speed_up(spec, count, link, tokens):
    group = [f"cuda:{index}" for index in range(count)]
    card = {"memory": "80GB", "flops": FLOPS, "peers": dict.fromkeys(group, link * 1e9)}
    machine = described({**dict.fromkeys(group, card), "cpu": {"memory": "64GB"}})
    costs = Costs(spec, machine, dict.fromkeys(group, 80 * 10**9), Workload(tokens=tokens))
    return next(costs.candidates()).seconds / costs.token_split(group).seconds


def main():
    with torch.device("meta"):
        spec = TensorIndex(common.flux(common.FULL_SIZE).bfloat16()).spec(lambda region: False)
    rows = [
        (name, link, f"{tokens:,}", *(f"{speed_up(spec, count, link, tokens):.1f}" for count in CARDS))
        for name, link in LINKS.items()
        for tokens in TOKENS
    ]
    common.print_table(("Link", "GB/s", "Tokens", *(f"{count} cards" for count in CARDS)), rows)


if __name__ == "__main__":
    main()
