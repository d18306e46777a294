"""How far rounding alone takes a split from the unsplit result, through 57 bf16 blocks of Flux's width, on the CPU."""

import argparse
import sys

import torch
from torch import nn
from torch.nn import functional

from benchmarks import common
from hookparallel.hooks.parallel.replicas import vouching

TOKENS = 48, 16


class Arithmetic(torch.overrides.TorchFunctionMode):
    """Sums in float32 and rounds to bf16, as a card does. ``parts`` changes the order of the sums, as a split may.

    With ``fp8`` each part of the tokens is quantized by its own scale, and with ``wrong`` it attends only to itself.
    """

    def __init__(self, parts, fp8=False, wrong=False):
        super().__init__()
        self.parts, self.fp8, self.wrong = parts, fp8, wrong

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.linear:
            return self.linear(*args)
        if function is not functional.scaled_dot_product_attention:
            return function(*args, **kwargs or {})
        given = args[:3] or [kwargs[name] for name in ("query", "key", "value")]
        shares = zip(*(each.float().chunk(self.parts if self.wrong else 1, 2) for each in given))
        return torch.cat([function(*share) for share in shares], 2).bfloat16()

    def linear(self, x, weight, bias):
        x = x.float()
        if self.fp8 and x.dim() == 3:
            scaled = [(part, part.abs().max() / 448) for part in x.chunk(self.parts, 1)]
            x = torch.cat([(part / scale).to(torch.float8_e4m3fn).float() * scale for part, scale in scaled], 1)
        products = map(functional.linear, x.chunk(self.parts, -1), weight.float().chunk(self.parts, -1))
        return (sum(products) + bias).bfloat16()


def model(gate):
    """Two blocks of each kind take turns, so that it fits in RAM. ``gate`` is how much a block adds to the stream."""
    flux = common.flux(common.FULL_SIZE, 2, 2)
    for name, weight in flux.named_parameters():
        if "blocks" in name and name.endswith("linear.bias"):
            weight.normal_(std=gate)
    for name, count in (("transformer_blocks", 19), ("single_transformer_blocks", 38)):
        setattr(flux, name, nn.ModuleList(getattr(flux, name)[index % 2] for index in range(count)))
    return nn.Module.to(flux, torch.bfloat16)


@torch.no_grad()
def errors(gate):
    flux, inputs = model(gate), common.flux_inputs("cpu", 1, common.FULL_SIZE, TOKENS, torch.bfloat16)
    for name in ("hidden_states", "encoder_hidden_states"):
        inputs[name].normal_()

    def run(*how, **options):
        with Arithmetic(*how, **options):
            return flux(**inputs).sample

    whole = run(1)
    pairs = (whole, run(2)), (run(1, fp8=True), run(2, fp8=True)), (whole, run(2, wrong=True))
    return [vouching._relative_error(*pair) for pair in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gates", nargs="*", type=float, default=[0.1, 0.5])
    allowed, rows = vouching.tolerance([torch.bfloat16], []), {gate: errors(gate) for gate in parser.parse_args().gates}
    header = "Gates", "Another order of sums", "And fp8 scales for each share", "Attention not exchanged"
    common.print_table(header, [(gate, *(f"{e:.3f}" for e in found)) for gate, found in rows.items()])
    print(f"\nAllowed: {allowed}, and {vouching.QUANTIZED} with fp8.")
    return int(not all(plain < allowed and fp8 < vouching.QUANTIZED < wrong for plain, fp8, wrong in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
