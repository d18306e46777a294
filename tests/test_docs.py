"""The manual's samples run, and its lists are the code's."""

import copy
import functools
import inspect
import re
import string
from pathlib import Path

import diffusers
import pytest
import torch

import hookparallel as hp
from hookparallel.comfy.nodes import NODE_CLASS_MAPPINGS
from hookparallel.events import CATALOGUE
from tests.support import models, pipelines
from tests.support.rig import A, B, assert_same, to

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def samples(page, language="python"):
    found = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [sample.replace("cuda:0", A).replace("cuda:1", B) for sample in found]


def recording_install(install, results, model, *args, **kwargs):
    installation = install(model, *args, **kwargs)
    model.register_forward_hook(lambda module, args, output: results.append(output))
    return installation


@pytest.mark.cards(2)
@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(sample, id=f"{page.stem}-{n}")
        for page in PAGES[1:]
        for n, sample in enumerate(samples(page))
        if "(pipe" not in sample
    ],
)
def test_a_sample_runs_and_leaves_a_working_model(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    on_flux = "(transformer, " in sample
    model, inputs = models.flux() if on_flux else (models.Toy(), {"x": models.sample(3)})
    inputs = to(A, inputs)
    models.save(model, "model.safetensors")
    plain, results = copy.deepcopy(model).to(A), []
    # The hook is outside the library's, so it sees each call's result, whatever the sample does afterwards.
    monkeypatch.setattr(hp, "install", functools.partial(recording_install, hp.install, results))
    names = {"hp": hp, "transformer" if on_flux else "model": model, **inputs}
    try:
        with torch.no_grad():
            exec(sample, names)
            if "refresh" in sample:
                plain.blocks[0].up.weight[5] = 0
            if "strength" in sample:
                plain.blocks[0].register_forward_hook(lambda block, args, output: output * 0.5)
            elif hp.installation_of(model):
                model(**inputs)
            for result in results:
                assert_same(result, plain(**inputs), exact=False)
            assert results or not re.search(r"hp\.install\((model|transformer)", sample)
    finally:
        hp.uninstall(model)
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_the_readmes_sample_runs_as_pasted(capsys):
    sample = samples(ROOT / "README.md")[0]
    names = {}
    exec(sample, names)
    assert "1 calls" in capsys.readouterr().out
    assert_same(names["y"], names["model"](names["x"]).detach(), exact=False)


@pytest.mark.cards(2)
@pytest.mark.parametrize("sample", [sample for page in PAGES for sample in samples(page) if "(pipe" in sample])
def test_a_sample_with_a_pipeline_runs_and_leaves_it_working(sample):
    class Small(diffusers.FluxPipeline):
        def __call__(self, prompt, **options):
            small = {"height": 16, "width": 16, "num_inference_steps": 1, "max_sequence_length": 11}
            return super().__call__(prompt, **{**small, **options})

    pipe = pipelines.built(pipelines.flux)
    expected, pipe.__class__ = pipelines.run(pipelines.built(pipelines.flux).to(A)), Small
    exec(sample, {"hp": hp, "pipe": pipe})
    assert_same(pipelines.run(pipe), expected, exact=False, tolerance=1e-3)
    hp.uninstall(pipe)


def test_the_architecture_names_only_what_exists():
    page, source = text("architecture.md"), ROOT / "hookparallel"
    code = "".join(path.read_text(encoding="utf-8") for path in source.rglob("*.py"))
    files = re.findall(r"`([\w/]+\.py)`", page)
    assert (
        files
        and [name for name in files if not any(ROOT.glob(f"[ht]*/**/{name}")) and not (ROOT / name).exists()] == []
    )
    assert [name for name in re.findall(r"`([A-Z][a-z]\w+)[`.]", page) if f"class {name}" not in code] == [
        "KeyboardInterrupt"
    ]


def test_the_sample_placement_file_opens():
    (sample,) = samples(ROOT / "docs/placements.md", "json")
    assert hp.plan(models.Toy(), hp.Placement.from_json(sample)).where("blocks.5.up") == (A, "cpu")


def test_the_catalogue_of_events_is_the_codes():
    sections = re.findall(r"^### (\w+)\n\n(.*?)\n(?:\n|\Z)", text("events.md"), re.MULTILINE | re.DOTALL)
    entry = re.compile(r"^- `(\w+)`(?: \((.*?)\))?:", re.MULTILINE)
    rows = [(name, level.lower(), fields) for level, body in sections for name, fields in entry.findall(body)]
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
        takes_arguments = found not in (
            hp.Installation,
            hp.Placement,
            hp.HookParallelError,
            hp.DoesNotFit,
            hp.OutOfMemory,
        )
        members = inspect.signature(found).parameters if takes_arguments else vars(found)
        (own,) = re.findall(rf"^## `{name}`$.*?(?=^## )|^\| `{name}\([^\n]*\| \[", page, re.MULTILINE | re.DOTALL)
        code = " ".join(re.findall(r"`([^`\n]+)`", own))
        assert [word for word in members if word[0] != "_" and not re.search(rf"\b{word}\b", code)] == [], name


def test_every_node_is_listed():
    assert set(re.findall(r"`(HookParallel\w+)`", text("comfyui.md"))) == set(NODE_CLASS_MAPPINGS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        text = target.read_bytes().decode(errors="replace")  # a picture is no text
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
