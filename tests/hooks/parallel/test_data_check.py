"""What a batch split must notice before it trusts itself."""

import pytest
import torch

import hookparallel as hp
from tests.models import Toy, sample
from tests.rig import A, B, assert_same, reference

pytestmark = pytest.mark.usefixtures("no_gradients")


def split(body, events):
    model = Toy(body=body, count=2)
    return model, hp.install(model, hp.Replicate({A: 1, B: 1}), on_event=events)


def through(model, x):
    return model.blocks[1](model.blocks[0](x))


def test_a_returned_argument_has_each_row_once(events):
    model, installation = split(lambda m, batch: (through(m, batch["x"]), batch), events)
    given = {"x": sample(4), "device": torch.device(A)}
    output, returned = model(given)
    assert returned is given and len(given["x"]) == len(output) == 4
    assert installation.report()["devices"][B]["share"] == 2


def keeps_rows(model, x):
    model.previous = through(model, x) + getattr(model, "previous", 0)
    return model.previous


def logs_a_mean(model, x, log):
    log.append(float(x.mean()))
    return through(model, x)


@pytest.mark.parametrize(
    ("body", "size"),
    [
        (lambda m, x: through(m, x).cpu().numpy(), len),
        (lambda m, x: torch.distributions.Normal(through(m, x), 1), lambda normal: normal.batch_shape[0]),
        (lambda m, x: (through(m, x), x.shape), lambda output: output[1][0]),
        (keeps_rows, len),
    ],
)
def test_what_cannot_be_joined_runs_whole(body, size, events):
    model, _ = split(body, events)
    assert [size(model(sample(4))) for _ in range(2)] == [4, 4]
    assert events.warnings == ["batch_not_split"]


def test_a_number_written_into_an_argument_is_the_whole_batchs(events):
    model, _ = split(logs_a_mean, events)
    model(x := sample(4), log := [])
    assert log == [float(x.mean())] and events.warnings == ["batch_not_split"]


@pytest.mark.parametrize("as_attribute", [False, True])
def test_a_setting_that_starts_mixing_rows_is_checked_again(as_attribute, events):
    def body(model, x, mix=None):
        return through(model, x) + (model.mix if mix is None else mix) * x.mean(0)

    model, x = Toy(body=body, count=2), sample(4)
    model.mix = 0.0
    expected = [reference(model, x, mix) for mix in (0.0, 0.5)]
    hp.install(model, hp.Replicate({A: 1, B: 1}), on_event=events)
    for mix, wanted in zip((0.0, 0.5), expected):
        if as_attribute:
            model.mix = mix
        assert_same(model(x, None if as_attribute else mix), wanted, exact=False)
    assert len(events.named("split_checked")) == 1 and events.warnings == ["batch_not_split"]


def test_a_changing_timestep_is_checked_once(events):
    model, _ = split(lambda m, x, step: through(m, x) * step + m.step, events)
    for step in (0.9, 0.7, 0.5):
        model.step = step
        model(sample(4), step)
    assert len(events.named("split_checked")) == 1 and not events.warnings
