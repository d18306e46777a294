"""The rules for bands of rows and for indexes along the split axis, on random shapes, against the whole operation."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

from hookparallel.sharding.partition import Cut, in_turn
from tests.sharding.harness import sharding
from tests.support.rig import A, B

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]

MESHES = [([(A, 1), (B, 1)], 1), ([(A, 1)], 4), ([(A, 1), (B, 1)], 2)]


def convolution(rng, picture):
    sides = picture.dim() - 2
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(sides)] for most in (4, 3, 2))
    padding, groups = [rng.randint(0, size - 1) for size in kernel], rng.choice([1, 2])
    weight, bias = torch.randn(4, picture.shape[1] // groups, *kernel).to(A), rng.choice([None, torch.randn(4).to(A)])
    function = functional.conv2d if sides == 2 else functional.conv3d
    return lambda x: function(x, weight, bias, stride, padding, dilation, groups)


def padding(rng, picture):
    amounts, mode = (
        [rng.randint(0, 1) for _ in range(2 * picture.dim() - 4)],
        rng.choice(["constant", "replicate", "reflect"]),
    )
    return lambda x: functional.pad(x, amounts, mode)


def norm(rng, picture):
    affine, groups = rng.choice([(), tuple(torch.randn(2, picture.shape[1]).to(A))]), rng.choice([1, 2, 4])
    return lambda x: functional.group_norm(x + 30, groups, *affine)


def enlarging(rng, picture):
    factor, mode = rng.choice([1, 2, 4]), rng.choice(["nearest", "nearest-exact"])
    size = [side * factor for side in picture.shape[2:]]
    how = rng.choice([{"scale_factor": factor}, {"size": size}])
    return lambda x: functional.interpolate(x, mode=mode, **how)


def picking(rng, picture):
    index = torch.tensor([rng.randrange(picture.shape[-2]) for _ in range(rng.randint(2, 9))]).to(A)
    return lambda x: x.index_select(-2, index)


def putting(rng, picture):
    index = torch.tensor(rng.sample(range(picture.shape[-2]), 5)).to(A)
    return lambda x: x.index_copy(-2, index, 2 * x[..., 3:8, :])


@pytest.mark.parametrize("operation", [convolution, padding, norm, enlarging, picking, putting])
def test_a_rule_gives_what_the_whole_operation_gives_and_gathers_nothing(operation, request):
    gathered, cases = 0, max(60, request.config.getoption("--cases"))
    for seed in range(cases):
        rng = random.Random(seed)
        shares, slices = rng.choice(MESHES)
        picture = torch.randn(rng.randint(1, 2), 4, *[7] * rng.randint(0, 1), rng.randint(8, 17), 7).to(A)
        function, rows = operation(rng, picture), picture.shape[-2]
        edges = [0, *sorted(rng.randint(1, rows) for _ in range(len(shares) * slices - 1)), rows]
        cut = Cut(-2, in_turn([stop - start for start, stop in itertools.pairwise(edges)]))
        with torch.inference_mode(seed % 2 == 0), sharding(shares, slices) as call:
            with call.direct():
                bands = call.launch(
                    torch.clone, call.rows([picture], [(0, -2)], cut, picture.device, ""), cut, picture.device
                )
            found = function(bands)
            bands.zero_()  # which no deferred part may see
        torch.testing.assert_close(found.cpu(), function(picture).cpu(), rtol=1e-4, atol=1e-4, msg=f"seed {seed}")
        gathered += bool(call.tally.gathers)
    assert gathered <= cases * 0.2 * (operation is padding)  # a band of one row cannot be mirrored


@pytest.mark.parametrize("factor", [1.5, 2.1, 3])
def test_other_factors_are_gathered(factor):
    picture = torch.randn(1, 2, 8, 4).to(A)
    with sharding(*MESHES[0]) as call:
        cut = Cut(-2, in_turn([3, 5]))
        with call.direct():
            bands = call.launch(
                torch.clone, call.rows([picture], [(0, -2)], cut, picture.device, ""), cut, picture.device
            )
        found = [functional.interpolate(bands, scale_factor=each) for each in (2.0, factor)]
    torch.testing.assert_close(found[1].cpu(), functional.interpolate(picture, scale_factor=factor).cpu())
    assert call.tally.gathers
