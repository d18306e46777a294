"""Run under torchrun by tests/hooks/test_sequence.py: each family on two ranks, then a rank that raises."""

import datetime
import os
import sys

import torch
from torch import distributed

import hookparallel as hp
from tests.support import denoisers, models
from tests.support.rig import CARDS, assert_same, to, vgpu, weight_bytes


@torch.no_grad()
def main():
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    device = CARDS[rank]
    torch.manual_seed(0)
    model, given = denoisers.build("MochiTransformer3DModel", *denoisers.DENOISERS["MochiTransformer3DModel"])
    given = to(device, given)
    expected = model.to(device)(**given)
    for slices in (1, 2):
        hp.install(model, hp.SequenceParallel(group=distributed.group.WORLD, device=device, slices=slices), strict=True)
        assert_same(model(**given), expected, exact=False, tolerance=2e-4)
        assert hp.installation_of(model).report()["split_share"] > 0.9
    for name, family in models.TOKEN_FAMILIES.items():
        torch.manual_seed(0)
        model, given = family()
        given = to(device, given)
        expected = model.to(device)(**given)
        budgets = {device: weight_bytes(model) * 3 // 4} if name == "flux" else None
        request = hp.SequenceParallel([3, 2], group=distributed.group.WORLD, device=device, budgets=budgets, timeout=8)
        hp.install(model, request, strict=True)
        assert_same(model(**given), expected, exact=False)
        print(f"{name} matched\n", end="", flush=True)
    assert not vgpu.take_races()

    if rank:
        model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    store = distributed.FileStore(sys.argv[1])
    try:
        model(**given)
    except ZeroDivisionError:
        store.wait(["told"], datetime.timedelta(seconds=60))  # alive and silent, which is harder to notice than dead
    except hp.HookParallelError:
        print("rank 0 was told while its peer was alive" * (not store.check(["gone"])), flush=True)
        store.set("told", "yes")
    finally:
        store.set("gone", "yes")
    os._exit(0)  # the group is broken, and would wait for its peer


if __name__ == "__main__":
    main()
