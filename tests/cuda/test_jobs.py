"""Several models that share one card as a cache, job after job."""

import random

import pytest
import torch

import hookparallel as hp
from tests import fakecuda
from tests.cuda.cards import DENOISER, FREE, MB, A, card_of, checker, no_refusals, stack


def new_job():
    models = {"encoder": stack([19] * 6), "denoiser": stack(DENOISER), "decoder": stack([3, 2, 1])}
    encode, step, decode = (checker(model, size) for model, size in zip(models.values(), (1, 4, 11)))
    return models, lambda: [call() for call in (encode, step, step, step, decode)], encode, step


@pytest.mark.parametrize("card", [260, 400, 800])
def test_job_after_job_runs_and_the_driver_refuses_nothing(card, events):
    models, run, encode, step = new_job()
    card_of(card)
    with hp.install(models, hp.Auto(FREE), on_event=events) as installation, no_refusals():
        for _ in range(3):
            run()
        encode(), step()
        before = fakecuda.counters()
        step()
        after, report = fakecuda.counters(), installation.report()
    assert not events.warnings and after.get("frees") == before.get("frees")
    held = report["devices"][A]
    assert min(card - 160, 330) * MB < held["buffer_bytes"] <= held["reserved_bytes"]
    assert card < 800 or after["bytes cpu>cuda:0"] - before["bytes cpu>cuda:0"] < 5 * MB  # only its input


@pytest.mark.parametrize("seed", range(2))
def test_random_calls_of_random_models_on_a_random_card(seed):
    rng = random.Random(seed)
    models = {name: stack([rng.choice([2, 9, 21, 30]) for _ in range(8)]) for name in "abc"}
    calls = [checker(model, rng.uniform(0.1, 10)) for model in models.values() for _ in range(2)]
    card_of(rng.uniform(250, 400))
    with hp.install(models, hp.Auto(FREE)):
        for call in rng.choices(calls, k=8) * 3:
            call()


@pytest.mark.parametrize("change", ["no more chunks", "a need that nothing shows"])
def test_the_cache_gives_way_when_the_same_shapes_need_more_room(change):
    models, hunger = {"encoder": stack([19] * 6), "denoiser": stack(DENOISER)}, [1]
    models["denoiser"][7].register_forward_hook(lambda _, args, y: y + y.new_zeros(hunger[0] // 4 + 1)[0])
    encode, step = checker(models["encoder"], 1), checker(models["denoiser"], 10)
    for block in models["denoiser"]:
        block.pieces = 16
    card_of(400)
    with hp.install(models, hp.Auto(FREE)):
        for _ in range(3):
            encode(), step(), step()
        if change == "no more chunks":
            for block in models["denoiser"]:
                block.pieces = 1
        else:
            hunger[0] = 220 * MB
        encode(), step(), step()
        with no_refusals():
            encode(), step(), step()


def test_the_caller_has_room_between_jobs():
    models = {"encoder": stack([19] * 6), "denoiser": stack(DENOISER * 2)}
    encode, step = checker(models["encoder"], 0.1), checker(models["denoiser"], 0.1)
    card_of(600)
    with hp.install(models, hp.Auto(FREE)):
        for steps in (2, 2, 2, 3):
            encode()
            for _ in range(steps):
                step()
            assert stack([55]).to(A)[0].first.is_cuda


def test_a_budget_in_bytes_holds_for_reserved_memory():
    models, run, *_ = new_job()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(A)
    with hp.install(models, hp.Offload(A, {A: "150MB", "cpu": "*"})):
        for _ in range(3):
            run()
            torch.cuda.empty_cache()
            assert torch.cuda.memory_allocated(A) - before <= 150 * MB
            assert torch.cuda.memory_reserved(A) - before <= 150 * MB + (40 << 20)  # whole pages
