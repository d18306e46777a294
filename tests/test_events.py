"""Events that no other test meets on its way."""

import logging
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import hookparallel as hp
from hookparallel.events import CATALOGUE
from tests.support.models import WIDTH, Toy, place, sample
from tests.support.rig import A, B, vgpu


def test_every_event_is_named_in_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    assert [name for name in CATALOGUE if not re.search(f'"{name}"', tests)] == []


@pytest.mark.parametrize("log", [5, ["events.jsonl"], "no\0file"])
def test_a_log_that_is_no_path_is_refused(log):
    with pytest.raises(hp.HookParallelError, match="log"):
        hp.install(Toy(), A, log=log)


def test_calls_and_the_end_are_told(events, caplog):
    model = Toy()
    with caplog.at_level(logging.DEBUG, "hookparallel"), place("all streamed", model, on_event=events):
        model(sample()), model(sample())
    assert ["call_finished" in record.getMessage() for record in caplog.records].count(True) == 2
    assert [event["calls"] for event in events.named("uninstalled")] == [2]


@pytest.mark.cards(2)
def test_a_device_whose_share_rounds_to_nothing(events):
    hp.plan(Toy(count=2), hp.Pipeline({A: 100, B: 1}), on_event=events)
    assert [event["device"] for event in events.named("device_unused")] == [B]


def test_a_weight_of_the_parent_stays_on_the_card(events):
    model = Toy()
    model.gain = nn.Parameter(torch.ones(WIDTH))
    place("all streamed", model, on_event=events)
    assert [(event["device"], event["store"]) for event in events.named("kept_resident")] == [(A, "cpu")]


def test_an_edited_weight_cannot_stream_from_the_file(events, tmp_path):
    model = Toy()
    installation = place("disk", model, tmp_path, on_event=events)
    model.blocks[2].up.bias.data.add_(1)
    installation.report()
    assert [event["block"] for event in events.named("kept_in_ram")] == ["blocks.2.up.bias"]


def test_a_weight_that_is_read_outside_its_block(events):
    model = Toy(body=lambda m, x: x + m.blocks[1].norm.weight)
    place("all streamed", model, on_event=events)
    model(sample())
    assert [(event["store"], event["device"]) for event in events.named("hook_bypassed")] == [("cpu", A)]


@pytest.mark.virtual
def test_a_failed_install_is_told(events):
    with vgpu.failing(3), pytest.raises(torch.OutOfMemoryError):
        hp.install(Toy(), A, on_event=events)
    assert "out of memory" in events.named("install_failed")[0]["reason"]


@pytest.mark.parametrize("escape", ["\x1b[2J", "\x9b2J", "\r", "\u202e"])
def test_control_characters_in_a_name_reach_no_log_or_error(escape, events, caplog):
    model = Toy(body=lambda m, x: x)
    model.add_module(f"odd{escape}", nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 256)))
    del model.blocks
    with pytest.raises(hp.DoesNotFit, match="odd") as refusal:
        hp.install({f"odd{escape}": model}, hp.Offload(A, {A: 1}))
    with caplog.at_level(logging.INFO, "hookparallel"):
        hp.install({f"job{escape}": model}, {"": {"compute": A, "store": "cpu"}}, on_event=events)
        model(sample())
    assert "odd" in events.named("hook_never_fired")[0]["message"] and "odd" in caplog.text
    assert escape not in str(refusal.value) + caplog.text + events.named("hook_never_fired")[0]["message"]
