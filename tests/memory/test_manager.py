"""What several placed models share: the cap on pinned RAM, and what was measured."""

import pytest

import hookparallel as hp
from tests.support.models import Toy, place, sample
from tests.support.rig import A, B, allocated, assert_same, reference, vgpu, weight_bytes

pytestmark = [pytest.mark.virtual, pytest.mark.usefixtures("no_gradients")]


def pinned_weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters() if weight.is_pinned())


def test_one_cap_holds_for_all_models(events):
    models, cap = [Toy() for _ in range(3)], weight_bytes(Toy()) * 3 // 2
    installations = [place("all streamed", model, pin=cap, on_event=events) for model in models]
    assert cap / 2 < sum(map(pinned_weight_bytes, models)) <= cap
    assert sum(installation.report()["pinned_bytes"] for installation in installations) <= cap
    assert "other placed models" in events.named("pinned")[-1]["reason"]
    hp.uninstall(models[0])
    later = Toy()
    place("all streamed", later, pin=cap)
    assert pinned_weight_bytes(later) > weight_bytes(later) / 2


def test_installing_again_follows_the_new_cap():
    model, x = Toy(), sample()
    expected, size = reference(model, x), weight_bytes(model)
    for cap, least in ((True, size), (size // 2, 0), (1000, 0), (True, size), (False, 0)):
        installation = place("all streamed", model, pin=cap)
        assert least <= pinned_weight_bytes(model) <= installation.report()["pinned_bytes"]
        assert cap is True or installation.report()["pinned_bytes"] <= cap
        assert_same(model(x), expected)


def test_nothing_is_probed_twice(events):
    first, second = Toy(), Toy()
    with vgpu.measure() as probing:
        hp.install(first, hp.Auto({A: "*", B: "*"}), on_event=events)
    assert probing.flops[A] and probing.flops[B] and len(events.named("link_verified")) == 1
    with vgpu.measure() as later:
        hp.plan(second, hp.Auto({A: "*", B: "*"}), on_event=events)
    assert later.seconds == 0
    hp.install(second, hp.Auto({A: "*", B: "*"}), on_event=events)
    hp.install(first, hp.Pipeline({A: 1, B: 1}), on_event=events)
    assert len(events.named("link_verified")) == 1


def test_a_plan_that_does_not_fit_names_what_other_models_hold():
    first, second = Toy(), Toy()
    vgpu.configure(vgpu.Card(memory=allocated(collect=True)[0] + weight_bytes(first) * 3 // 2))
    hp.install(first, A)
    with pytest.raises(hp.DoesNotFit, match="other placed models"):
        hp.install(second, A)
