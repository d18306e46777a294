"""The manual's samples run, and its lists are the code's."""

import inspect
import re
import string
from pathlib import Path

import pytest
import torch

import hookparallel as hp
from hookparallel.comfy.nodes import NODE_CLASS_MAPPINGS
from hookparallel.events import CATALOGUE
from tests import models
from tests.rig import A, B, assert_same, reference, to

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def samples(page, language="python"):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [sample.replace("cuda:0", A).replace("cuda:1", B) for sample in found]


@pytest.mark.cards(2)
@pytest.mark.parametrize(
    "sample",
    [pytest.param(sample, id=f"{page.stem}-{n}") for page in PAGES for n, sample in enumerate(samples(page))],
)
def test_a_sample_runs_and_leaves_a_working_model(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    on_flux = "(transformer, " in sample
    model, inputs = models.flux() if on_flux else (models.Toy(), {"x": models.sample(3)})
    inputs = to(A, inputs)
    expected = reference(model, **inputs)
    models.save(model, "model.safetensors")
    try:
        with torch.no_grad():
            exec(sample, {"hp": hp, "transformer" if on_flux else "model": model, **inputs})
            if hp.installation_of(model) and "refresh" not in sample:
                assert_same(model(**inputs), expected, exact=False)
    finally:
        hp.uninstall(model)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_the_sample_placement_file_opens():
    (sample,) = samples(ROOT / "docs/placements.md", "json")
    assert hp.plan(models.Toy(), hp.Placement.from_json(sample)).where("blocks.5.up") == (A, "cpu")


def test_the_catalogue_of_events_is_the_codes():
    rows = re.findall(r"^\| `(\w+)` \| (debug|info|warning|strict|error) \|(.*?)\|", text("events.md"), re.MULTILINE)
    assert {name: (level, re.findall(r"\w+", fields)) for name, level, fields in rows} == {
        name: (
            "strict" if kind.refusable else kind.level,
            [field for _, field, _, _ in string.Formatter().parse(kind.message) if field],
        )
        for name, kind in CATALOGUE.items()
    }


def test_what_is_public_is_what_the_reference_lists():
    page = text("api.md")
    listed = re.findall(r"^## `(\w+)`", page, re.MULTILINE) + re.findall(r"^\| `(\w+)\(.*\| \[", page, re.MULTILINE)
    assert sorted(listed) == hp.__all__
    for name in hp.__all__:
        found = getattr(hp, name)
        takes_arguments = found not in (hp.Installation, hp.Placement, hp.HookParallelError)
        members = inspect.signature(found).parameters if takes_arguments else vars(found)
        assert [word for word in members if word[0] != "_" and not re.search(rf"\b{word}\b", page)] == [], name


def test_every_node_is_listed():
    assert set(re.findall(r"`(HookParallel\w+)`", text("comfyui.md"))) == set(NODE_CLASS_MAPPINGS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
