"""Token splits and slices by sharded tensors, on diffusers' transformers."""

import pytest
import torch

import hookparallel as hp
from tests.support import denoisers, models
from tests.support.rig import A, B, assert_same, reference, to

pytestmark = pytest.mark.usefixtures("no_gradients")

# Every block picks a few rows: of the prompt, or of a table of modulations that at this size is as long as the tokens.
PICKED_ROWS = {"MochiTransformer3DModel": {"index"}, "ChromaTransformer2DModel": {"add", "mul"}}


def matches(model, given, expected, placement, events):
    """Returns how many tokens each card computed."""
    with hp.install(model, placement, on_event=events) as installation, torch.inference_mode():
        assert_same([model(**given), model(**given)], [expected] * 2, exact=False, tolerance=2e-4)
        return [row["share"] for row in installation.report()["devices"].values()]


@pytest.mark.parametrize("name", denoisers.DENOISERS)
def test_each_class_matches_split_and_sliced(name, events):
    model, given = denoisers.build(name, *denoisers.DENOISERS[name])
    given = to(A, given)
    expected = reference(model, **given)
    assert min(matches(model, given, expected, hp.SequenceParallel({A: 1, B: 1}), events)) > 15
    matches(model, given, expected, hp.SequenceParallel({A: 1}, slices=3), events)
    assert 3 in [event["slices"] for event in events.named("tokens_sliced")]
    assert not [event["message"] for event in events if event["level"] != "info"]
    has_experts = any("experts" in name for name, _ in model.named_modules())  # each takes tokens by an index
    repeated = {event["operation"] for event in events.named("gathered") if event["count"] > 5}
    assert has_experts or repeated <= PICKED_ROWS.get(name, set())


@pytest.mark.parametrize("family", models.TOKEN_FAMILIES)
def test_the_known_families_are_sliced_on_each_card(family, events):
    model, given = models.TOKEN_FAMILIES[family]()
    given = to(A, given)
    placement = hp.SequenceParallel({A: 1, B: 1}, slices=2)
    assert min(matches(model, given, reference(model, **given), placement, events)) > 0
    assert events.named("tokens_sliced") and not events.warnings


@pytest.mark.parametrize("placement", [hp.SequenceParallel({A: 1, B: 1}), hp.SequenceParallel({A: 1}, slices=3)])
@pytest.mark.parametrize("name", denoisers.UNSPLITTABLE)
def test_a_class_that_mixes_tokens_outside_attention_matches(name, placement, events):
    model, given = denoisers.build(name, *denoisers.UNSPLITTABLE[name])
    given = to(A, given)
    matches(model, given, reference(model, **given), placement, events)
    assert set(events.warnings) <= {"tokens_not_split"}
