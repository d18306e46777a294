"""Whatever a parser is given, the result is a valid placement or a HookParallelError."""

import collections
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hookparallel as hp
from hookparallel.cli.diagnosis import read_log
from hookparallel.model.index import TensorIndex
from hookparallel.placement.layout import Layout
from hookparallel.utils import sizes, trees
from tests.placement.machines import FIXTURE, MACHINE, model, planned, resting

MODEL = model(4, 2)
OUTLINE = TensorIndex(MODEL).spec(lambda leaf: True)
DEVICES = ["cuda:0", "cuda:1", "cpu", "disk"]
devices = st.sampled_from([*DEVICES, "CUDA", "cuda:9", "meta", "", "mps"])
amounts = st.sampled_from(["*", "0", "1", "0.5", ".1", "64mb", "0.1gb", "25%", "100%", "1e9", "-1", "٣", "9" * 99, ""])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | devices | amounts
anything = st.recursive(
    scalars, lambda x: st.lists(x, max_size=3) | st.dictionaries(devices, x, max_size=3), max_leaves=6
)
segments = st.sampled_from(["blocks", "layers", "weight", "*", "0", "1", "0-2", "3-1", "b*", "[", "", " "])
paths = st.lists(segments, max_size=5).map(".".join)
many = settings(max_examples=300)


outcomes = collections.Counter()


@pytest.fixture
def both_outcomes():
    """Refusing every input must not pass."""
    outcomes.clear()
    yield
    assert outcomes["accepted"] >= 10 and outcomes["refused"] >= 10, outcomes


plans = pytest.mark.usefixtures("both_outcomes")


def check(make, **options):
    try:
        placement = planned(make(), MODEL, **options)
    except hp.HookParallelError as error:
        assert str(error).isprintable()
        outcomes["refused"] += 1
        return None
    assert hp.Placement.from_json(placement.to_json()) == placement
    assert str(placement)
    outcomes["accepted"] += 1
    return placement


@many
@given(
    st.lists(st.tuples(devices, amounts).map(",".join), max_size=3).map(";".join),
    st.just("") | st.tuples(devices, amounts, devices).map(lambda tail: "#" + ";".join(tail)),
    st.just("") | st.text(max_size=2),
)
@plans
def test_allocation_strings(expert, tail, noise):
    if placement := check(lambda: expert + noise + tail):
        assert resting(placement).total() == OUTLINE.nbytes


@many
@given(
    st.dictionaries(
        paths, devices | st.dictionaries(st.sampled_from(["compute", "store"]), devices) | anything, max_size=3
    )
)
@plans
def test_rules_and_device_maps(rules):
    check(lambda: {"": "cuda:0", **rules})
    check(lambda: hp.from_device_map(rules))


@many
@given(scalars)
@plans
def test_sizes(value):
    try:
        assert 0 <= sizes.parse_size(value) <= sizes.MAX_BYTES
        outcomes["accepted"] += 1
    except hp.HookParallelError:
        outcomes["refused"] += 1


@many
@given(anything, st.lists(st.fixed_dictionaries({"device": devices, "percentage": scalars}), max_size=3))
@plans
def test_requests_and_chains(value, chain):
    for form in (hp.Pipeline, hp.Replicate, hp.SequenceParallel, hp.Auto, lambda v: hp.Offload("cuda:0", v), copy.copy):
        check(lambda form=form: form(value))
    check(lambda: chain)


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(DEVICES), st.integers(0, OUTLINE.nbytes * 5 // 4), min_size=1), st.integers(1, 3)
)
@plans
def test_a_plan_keeps_its_budgets(budgets, batch):
    shares = {"cuda:0": 1, "cuda:1": 2}
    for make in (
        lambda: hp.Offload("cuda:0", budgets),
        lambda: hp.Pipeline(shares, budgets=budgets),
        lambda: hp.Replicate(shares, budgets=budgets),
        lambda: hp.Auto(budgets, batch=batch),
    ):
        if placement := check(make):
            footprint = Layout(OUTLINE, placement).footprint
            assert all(footprint[name] <= budget for name, budget in budgets.items() if budget or name != "cpu")


def mutated(data, document):
    document = copy.deepcopy(document)
    plausible = st.sampled_from([0, 1, 2, 1e308, True, "2GB", "cuda:1", "cpu"])
    path = data.draw(st.sampled_from([path for path, _ in trees.walk(document) if path]))
    trees.put_at(document, path, data.draw(plausible | anything))
    return document


@many
@given(st.data())
@plans
def test_files_and_machines(data):
    check(lambda: hp.Placement.from_json(json.dumps(mutated(data, json.loads(FIXTURE.read_text())))))
    card = {
        "memory": "1GB",
        "free": "1GB",
        "flops": 1e12,
        "link": "1GB",
        "peers": {"cuda:1": 1e9},
        "capability": [8, 6],
    }
    check(lambda: "auto", machine=mutated(data, {**MACHINE, "cuda:0": card}))


events = st.fixed_dictionaries({"event": st.text(), "level": st.sampled_from(["info", "error"]), "message": st.text()})
noise = st.text('{}[]":,ab 1', min_size=1, max_size=9).filter(str.strip)


@many
@given(st.lists(events | noise), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n"]))
def test_every_event_in_a_log_is_read_and_every_other_line_is_counted(lines, encoding, newline):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + newline for line in lines)
    assert read_log(text.encode(encoding)) == (
        [line for line in lines if isinstance(line, dict)],
        [number for number, line in enumerate(lines, 1) if isinstance(line, str)],
    )
