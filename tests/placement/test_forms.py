"""Rules, device maps, chains and files."""

import json

import pytest
import torch

import hookparallel as hp
from tests.placement.machines import FIXTURE, GIB, model, planned, resting
from tests.support.models import Toy, sample
from tests.support.rig import A, B, assert_same, places, reference

MODEL = model(8, 2)


def test_the_most_specific_rule_wins_in_any_order():
    rules = {
        "blocks.3": "cpu",
        "blocks.2-5": "cuda:1",
        "blocks.*.layers.1": {"store": "cpu"},
        "blocks.*": "cuda:0",
        "": "cuda:0",
    }
    for given in (rules, dict(reversed(rules.items()))):
        placement = planned(given, MODEL)
        assert [placement.where(f"blocks.{index}")[0][-1] for index in range(8)] == [*"001u1100"]
        assert placement.where("blocks.4.layers.1") == ("cuda:1", "cpu")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"": "cuda:0", "blokcs.1": "cuda:1"}, "matches nothing.*It has blocks"),
        ({"": "cuda:0", "blocks.8-9": "cuda:1"}, "matches nothing"),
        ({"blocks.0-3": "cuda:0"}, "No rule says where blocks.4"),
        ({"": "cuda:0", "blocks.0-3": "cuda:1", "blocks.2-5": "cpu"}, "disagree about blocks.2"),
        ({"": {"device": "cuda:0"}}, "'compute' and 'store'"),
        ({"": {"compute": "disk"}}, "not compute"),
        ({"x" * 2000: "cuda:0"}, "up to 1000"),
    ],
)
def test_a_bad_rule_is_named(rules, message):
    with pytest.raises(hp.HookParallelError, match=message):
        planned(rules, MODEL)


def test_in_a_device_map_cpu_and_disk_only_store():
    device_map = {f"blocks.{index}": where for index, where in enumerate([1, 1, "cuda:0", 0, "cpu", "cpu", "disk", 0])}
    placement = planned(hp.from_device_map(device_map), MODEL)
    assert [placement.where(f"blocks.{index}") for index in (0, 3, 4, 6)] == [
        ("cuda:1", "cuda:1"),
        ("cuda:0", "cuda:0"),
        ("cuda:1", "cpu"),
        ("cuda:1", "disk"),
    ]
    assert planned(hp.from_device_map({"": "cpu"}), MODEL).where("blocks.0") == ("cpu", "cpu")


def test_a_map_that_accelerate_inferred_runs():
    from accelerate import infer_auto_device_map

    toy, x = Toy(), sample()
    expected, device_map = reference(toy, x), infer_auto_device_map(toy, {0: 70_000, "cpu": 10**6})
    hp.install(toy, hp.from_device_map(device_map))
    assert_same(toy(x), expected, exact=True)
    assert places(toy) == {A, "cpu"}


def test_a_chain_divides_by_its_sum_and_merges_a_repeated_device():
    chain = [{"device": name, "percentage": 10.0, "weight": 9} for name in ("cuda:0", "cuda:1", "cuda:1", "cuda:1")]
    assert resting(planned(chain)) == {"cuda:0": 5 * GIB, "cuda:1": 15 * GIB}


def test_a_chain_is_a_pipeline_at_batch_one_and_a_batch_split_above():
    toy, chain = Toy(), [{"device": A, "percentage": 50}, {"device": B, "percentage": 50}]
    calls = [(x, reference(toy, x)) for x in map(sample, (1, 4, 1))]
    installation = hp.install(toy, chain)
    for (x, expected), mode in zip(calls, ("pipeline", "batch split", "pipeline")):
        with torch.no_grad():
            assert_same(toy(x), expected, exact=False)
        assert installation.report()["mode"] == mode


def test_a_version_1_file_opens_whole():
    placement = hp.Placement.from_json(FIXTURE.read_bytes())
    assert json.loads(placement.to_json()) == json.loads(FIXTURE.read_bytes())
    assert planned(FIXTURE, model(4, 2)) == placement
    assert placement.mode == "batch split + offload" and placement.split.shares == (2, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_notepad_reads_like_a_clean_one(encoding, tmp_path):
    path = tmp_path / "plän.json"
    path.write_text(FIXTURE.read_text(), encoding=encoding, newline="\r\n")
    assert planned(path, model(4, 2)) == planned(str(path), model(4, 2)) == planned(FIXTURE, model(4, 2))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace('"buffers"', '"bufers"'), "'bufers': this key is unknown"),
        (lambda text: text.replace('"store"', '"rest"', 1), "rows.0"),
        (lambda text: text.replace('"adapt"', '"adopt"'), "split.adopt': this key is unknown"),
        (lambda text: text.replace('"version": 1', '"version": 1, "version": 1'), "twice"),
        (lambda text: text.replace("blocks.3", "blocks.9"), "no such module"),
        (lambda text: text[:-20], "not valid JSON.*line"),
        (lambda text: "[" * 10**6, "not valid JSON"),
        (lambda text: " " * (33 << 20) + text, "larger than"),
    ],
)
def test_a_bad_file_is_named(edit, message, tmp_path):
    (tmp_path / "plan.json").write_text(edit(FIXTURE.read_text()))
    with pytest.raises(hp.HookParallelError, match=message):
        planned(tmp_path / "plan.json", model(4, 2))


def test_a_table_prints_runs_of_blocks_as_one_line():
    lines = str(planned(hp.Pipeline({"cuda:0": 40, "cuda:1": 60}))).splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [["blocks.0-15", "cuda:0"], ["blocks.16-39", "cuda:1"]]


@pytest.mark.parametrize("shares", [[1e308, 1e308], [1e19, 1]])
def test_shares_in_a_file_have_the_limit_that_others_have(shares):
    content = json.loads(planned(hp.Replicate({"cuda:0": 1, "cuda:1": 1}), MODEL).to_json())
    content["split"]["shares"] = shares
    with pytest.raises(hp.HookParallelError, match="share of cuda:0"):
        hp.Placement.from_json(json.dumps(content))
