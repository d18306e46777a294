"""Random programs of views, writes and arithmetic. Every variable must end as it does unsplit."""

import random

import pytest
import torch
from torch.nn import functional

from tests.sharding.harness import AlwaysHeldBack, sharding
from tests.support.rig import A, B, C


def dim(r, x):
    return r.randrange(-x.dim(), x.dim())


def window(r, x):
    def one(n):
        start = r.randrange(n)
        return r.choice(
            [slice(None), slice(None), slice(start, r.randint(start + 1, n), r.choice([1, 1, 2, 3])), start]
        )

    return x[tuple(map(one, x.shape))]


def like(r, x, pool):
    return r.choice([y for y in pool if y.shape == x.shape or y.shape == x.shape[-1:]] + [torch.ones_like(x)])


def numbers(*shape):
    return (torch.arange(torch.Size(shape).numel(), device=A) * 1.7).sin().view(shape)


def heads(x):
    return x[(None,) * (4 - x.dim())] if x.dim() < 4 else x


STEPS = [
    lambda r, x, p: window(r, x),
    lambda r, x, p: window(r, x),
    lambda r, x, p: x.transpose(dim(r, x), dim(r, x)),
    lambda r, x, p: x.flatten(*sorted(r.sample(range(x.dim()), 2))),
    lambda r, x, p: x.unsqueeze(dim(r, x)),
    lambda r, x, p: x.unflatten(dim(r, x), r.choice([(2, -1), (-1, 2), (3, -1)])),
    lambda r, x, p: x.squeeze(),
    lambda r, x, p: x.reshape(-1, x.shape[-1]),
    lambda r, x, p: x.view(-1),
    lambda r, x, p: x.contiguous(),
    lambda r, x, p: r.choice(x.chunk(r.randint(2, 3), dim(r, x))),
    lambda r, x, p: r.choice(x.unbind(dim(r, x))),
    lambda r, x, p: x.unfold(dim(r, x), 2, r.randint(1, 3)).clone(),
    lambda r, x, p: x.diagonal(0, -2, -1),
    lambda r, x, p: x[None].expand(2, *x.shape) * 2,
    lambda r, x, p: x.clone(),
    lambda r, x, p: x.double().float(),
    lambda r, x, p: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * 1j),
    lambda r, x, p: x.view(torch.int32).view(torch.float32),
    lambda r, x, p: x.t_(),
    lambda r, x, p: x.unsqueeze_(0),
    lambda r, x, p: x + like(r, x, p),
    lambda r, x, p: torch.where(like(r, x, p) > 0.123, x, 0.5),
    lambda r, x, p: x.tanh(),
    lambda r, x, p: x.add_(like(r, x, p).clone()),
    lambda r, x, p: window(r, x).mul_(0.5),
    lambda r, x, p: window(r, x).fill_(0.3),
    lambda r, x, p: x.copy_(like(r, x, p) * 2),
    lambda r, x, p: torch.add(like(r, x, p), x, out=torch.empty_like(x) if r.random() < 0.5 else x.clone()),
    lambda r, x, p: x.index_fill_(dim(r, x), torch.tensor([0], device=A), 2.0),
    lambda r, x, p: x.cumsum_(dim(r, x)).tanh_(),
    lambda r, x, p: x.mean(dim(r, x), r.random() < 0.5),
    lambda r, x, p: x.softmax(dim(r, x)),
    lambda r, x, p: x.flip(dim(r, x)),
    lambda r, x, p: x.max(dim(r, x))[0],
    lambda r, x, p: x.roll(1, dim(r, x)),
    lambda r, x, p: x * x.sum().tanh().item(),
    lambda r, x, p: torch.cat([like(r, x, p), x], dim(r, x)),
    lambda r, x, p: torch.stack([x, like(r, x, p)], dim(r, x)),
    lambda r, x, p: torch.cat([x.narrow(d := dim(r, x), 1, x.size(d) - 1), x.narrow(d, 0, 1)], d),
    lambda r, x, p: functional.linear(x, numbers(r.choice([4, 6]), x.shape[-1]) / 2),
    lambda r, x, p: functional.linear(x, numbers(6, x.shape[-1]) / 2),
    lambda r, x, p: functional.layer_norm(x + numbers(*x.shape), x.shape[-r.randint(1, 2) :]),
    lambda r, x, p: functional.pad(x, (1, 0, 0, 1)),
    lambda r, x, p: (x @ like(r, x, p).mT).tanh(),
    lambda r, x, p: x.repeat(*[r.randint(1, 2) for _ in x.shape]),
    lambda r, x, p: functional.scaled_dot_product_attention(
        heads(x), heads(like(r, x, p)), heads(x), is_causal=r.random() < 0.5
    ),
    lambda r, x, p: torch.zeros(x.shape, device=A),
    lambda r, x, p: torch.empty_like(x).copy_(x),
    lambda r, x, p: x + torch.rand_like(x),
    lambda r, x, p: x.sum(dim(r, x)).tanh(),
    lambda r, x, p: x - x.amax(),
    lambda r, x, p: x.index_select(dim(r, x), torch.zeros(2, dtype=int, device=A)),
    lambda r, x, p: x * len(x.tolist()),
    lambda r, x, p: x * bool(x.data_ptr()),
    lambda r, x, p: x.to(p[0].device, copy=True),
    lambda r, x, p: functional.scaled_dot_product_attention(
        heads(x), heads(x), heads(like(r, x, p)), numbers(*[heads(x).shape[-2]] * 2)
    ),
]


def program(seed, log):
    r = random.Random(seed)
    torch.manual_seed(seed)
    pool = [torch.randn(r.choice([1, 2, 3, 6]), r.choice([9, 12, 18]), 4).to(A)]
    pool.append(functional.linear(pool[0], numbers(6, 4)))
    for _ in range(30):
        step, x = r.randrange(len(STEPS)), r.choice(pool[-4:] if r.random() < 0.6 else pool)
        try:
            y = STEPS[step](random.Random(r.random()), x, pool)
            log.append((step, tuple(y.shape)))
            pool += [y] * (0 < y.numel() < 3000 and y.dim() < 6)
        except Exception as error:
            log.append((step, "raises", *[repr(error)] * ("torch" not in type(error).__module__ != "builtins")))
    return pool


MESHES = {
    "two cards": {"shares": [(A, 2), (B, 1)]},
    "three cards": {"shares": [(A, 1), (B, 2), (C, 1)]},
    "held back": {"shares": [(A, 2), (B, 1)], "held": AlwaysHeldBack},
    "rows": {"shares": [(A, 1), (B, 1)], "rows": [2, 1]},
    "slices": {"shares": [(A, 1)], "slices": 3},
    "slices on two cards": {"shares": [(A, 1), (B, 1)], "slices": 2},
    "micro-batches": {"shares": [(A, 1)], "slices": 2, "rows": [1, 1]},
}


@pytest.mark.parametrize(
    "mesh", [pytest.param(name, marks=pytest.mark.cards(len(MESHES[name]["shares"]))) for name in MESHES]
)
def test_random_programs(mesh, request):
    split = 0
    for seed in range(request.config.getoption("--cases") // 2):
        logs = [], []
        with (torch.no_grad, torch.inference_mode)[seed % 2]():
            wanted = program(seed, logs[0])
            for _ in range(1 + ("held" in MESHES[mesh])):  # only an operation that has run before is held back
                with sharding(**MESHES[mesh]) as call:
                    logs[1].clear()
                    found = program(seed, logs[1])
        assert logs[1] == logs[0], seed
        torch.testing.assert_close(
            [t.cpu() for t in found], [t.cpu() for t in wanted], rtol=2e-3, atol=2e-3, msg=f"seed {seed}"
        )
        split += call.tally.split_work > 0
    assert split > seed / 4
