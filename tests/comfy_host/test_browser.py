"""ComfyUI's real front end in headless Chromium, in both of its renderers. SCREENSHOTS names a folder for some."""

import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from tests.comfy_host.boot import needs_comfyui
from tests.comfy_host.server import ROOT, serving
from tests.support.rig import A, B

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = [needs_comfyui, pytest.mark.virtual, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]
expect = playwright.expect
expect.set_options(timeout=60_000)
TEMPLATES = sorted(ROOT.glob("example_workflows/*.json"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("comfyui")) as running:
        yield running


@pytest.fixture(scope="module", params=["classic", "nodes-2"])
def page(request, server):
    settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": request.param == "nodes-2"}
    (server.base / "user/default").mkdir(exist_ok=True)
    (server.base / "user/default/comfy.settings.json").write_text(json.dumps(settings))
    with playwright.sync_playwright() as driver:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = driver.chromium.launch(executable_path=CHROMIUM, args=flags).new_page(
            viewport={"width": 1920, "height": 1080}
        )
        home = f"http://127.0.0.1:{server.port}/"
        page.route("**/*", lambda route: route.continue_() if route.request.url.startswith(home) else route.abort())
        page.goto(home)
        page.wait_for_function("!!(window.app?.graph && window.LiteGraph?.registered_node_types.HookParallelReport)")
        page.wait_for_function("!!app.extensionManager.workflow.activeWorkflow")
        page.evaluate(
            "window.ended = []; app.api.addEventListener('execution_success', e => ended.push(e.detail.prompt_id))"
        )
        page.renderer = request.param
        yield page


def shoot(target, page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        target.screenshot(path=Path(folder, f"{name}-{page.renderer}.png"))


def command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def saved(*nodes):
    """A workflow as the front end saves it. Each node is its type, its widgets' values, and its links by input."""
    graph = {"version": 0.4, "last_node_id": len(nodes), "nodes": [], "links": []}
    for number, (kind, values, wires) in enumerate(nodes, 1):
        inputs = []
        for name, (source, slot, link_type) in wires.items():
            graph["links"].append([link := len(graph["links"]) + 1, source, slot, number, len(inputs), link_type])
            inputs.append({"name": name, "type": link_type, "link": link})
        place = [360 * ((number - 1) // 3), 300 * ((number - 1) % 3)]
        fields = {"id": number, "type": kind, "pos": place, "size": [300, 100], "flags": {}, "order": number, "mode": 0}
        graph["nodes"].append({**fields, "properties": {}, "inputs": inputs, "widgets_values": values})
    return {**graph, "last_link_id": len(graph["links"]), "extra": {"ds": {"scale": 1, "offset": [100, 130]}}}


def sampling(*first, cfg=2):
    """The last of the first nodes gives the model."""
    model, inputs = (len(first), 0, "MODEL"), len(first) + 1
    wires = {"model": model, "positive": (inputs, 0, "CONDITIONING"), "negative": (inputs, 1, "CONDITIONING")}
    sampler = "KSampler", [0, "fixed", 2, cfg, "euler", "simple", 1], {**wires, "latent_image": (inputs, 2, "LATENT")}
    graph = saved(
        *first,
        ("Inputs", [], {}),
        sampler,
        ("HookParallelReport", [], {"model": model, "after": (inputs + 1, 0, "LATENT")}),
    )
    graph["nodes"][-1]["pos"] = [1100, 0]
    return graph


def load(page, graph):
    page.evaluate("graph => app.loadGraphData(graph)", graph)


def set_widget(page, kind, name, value):
    script = "([kind, name, v]) => { app.graph.findNodesByType(kind)[0].widgets.find(w => w.name == name).value = v }"
    page.evaluate(script, [kind, name, value])
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.checkState()")


def run(page):
    page.get_by_test_id("queue-button").click()


def queued(page, how=run):
    """The run's id."""
    with page.expect_response(lambda reply: reply.url.endswith("/prompt") and reply.request.method == "POST") as sent:
        how(page)
    return sent.value.json()["prompt_id"]


def hear_the_end(page, job):
    page.wait_for_function("job => window.ended.includes(job)", arg=job, timeout=60_000)


UNET = "UNETLoader", ["flux.safetensors", "default"], {}
LIST = "HookParallelDeviceList", [A, 50, B, 50, "cpu", 0, "cpu", 0], {}
SPLIT = "HookParallelPlace", ["batch split"], {"model": (1, 0, "MODEL"), "device_chain": (2, 0, "DEVICE_CHAIN")}


def test_the_report_is_readable_lasts_and_says_when_it_is_old(page):
    load(page, sampling(UNET, LIST, SPLIT, cfg=1))
    report = page.locator(".hookparallel-report:visible")
    expect(report).to_contain_text("Run the workflow")
    run(page)
    expect(report.locator("> *").first).to_contain_text("The batch was not split")
    shoot(page, page, "warning")
    set_widget(page, "KSampler", "cfg", 8)
    run(page)
    expect(report.locator(".verdict")).to_have_text(f"{A} and {B} computed at the same time.")
    expect(report.locator(".warning, .stale")).to_have_count(0)
    expect(report.locator(".device").nth(1)).to_contain_text("busy")
    box = report.bounding_box()
    assert box["width"] > 300 and box["height"] > 240
    assert report.evaluate("view => view.scrollHeight <= view.clientHeight + 1 && view.scrollWidth <= view.clientWidth")
    shoot(page, page, "report")

    command(page, "Comfy.Undo")
    page.wait_for_function("app.graph.findNodesByType('KSampler')[0].widgets.find(w => w.name == 'cfg').value == 1")
    expect(report).to_contain_text("at the same time")
    command(page, "Comfy.NewBlankWorkflow")
    expect(report).to_have_count(0)
    command(page, "Workspace.PreviousOpenedWorkflow")
    expect(report).to_contain_text("at the same time")

    set_widget(page, "HookParallelDeviceList", "device_2", "<b>cuda</b>")
    run(page)
    expect(report.locator(".stale")).to_have_text("The last run failed. This report is from an earlier run.")
    page.keyboard.press("Escape")


def held_until(file):
    return sampling(UNET, LIST, SPLIT, ("Wait", [str(file)], {"model": (3, 0, "MODEL")}))


def test_a_run_that_ends_in_another_tab_reports_to_its_own_workflow(page, tmp_path):
    graph = held_until(tmp_path / "go")
    report = page.locator(".hookparallel-report:visible")
    load(page, graph)
    job = queued(page)
    expect(report.locator(".stale")).to_have_text("The workflow is running.")
    load(page, graph)  # a new tab, whose Report node has the same number
    untouched = "Run the workflow to see what each card holds and does."
    expect(report).to_have_text(untouched)
    (tmp_path / "go").touch()
    hear_the_end(page, job)
    expect(report).to_have_text(untouched)
    command(page, "Workspace.PreviousOpenedWorkflow")
    expect(report.locator(".verdict")).to_have_text(f"{A} and {B} computed at the same time.")
    expect(report.locator(".stale")).to_have_count(0)
    command(page, "Workspace.NextOpenedWorkflow")
    expect(report).to_have_text(untouched)


def test_the_report_is_of_the_run_that_came_last_when_one_jumps_the_queue(page, tmp_path):
    load(page, held_until(tmp_path / "go"))
    report = page.locator(".hookparallel-report:visible")
    queued(page)
    expect(report.locator(".stale")).to_have_text("The workflow is running.")
    set_widget(page, "HookParallelPlace", "mode", "pipeline")
    last = queued(page)
    set_widget(page, "HookParallelPlace", "mode", "offload")
    queued(page, lambda page: command(page, "Comfy.QueuePromptFront"))
    (tmp_path / "go").touch()
    hear_the_end(page, last)
    expect(report.locator(".verdict")).to_contain_text("in turn")
    expect(report.locator(".stale")).to_have_count(0)


def test_the_report_draws_every_model_on_every_device(page):
    encoder = [
        ("Inputs", [], {}),
        ("HookParallelDonorCLIP", [B, 0.006, "cpu", "", False], {"clip": (3, 3, "CLIP")}),
        ("CLIPTextEncode", ["a lighthouse"], {"clip": (4, 0, "CLIP")}),
    ]
    cards = "Cards", [80], {"model": (1, 0, "MODEL")}
    graph = sampling(UNET, LIST, *encoder, cards, (*SPLIT[:2], {**SPLIT[2], "model": (6, 0, "MODEL")}))
    for link in graph["links"]:
        if link[3] == 9 and link[5] == "CONDITIONING":
            link[1:3] = 5, 0
    load(page, graph)
    run(page)
    report = page.locator(".hookparallel-report:visible")
    expect(report).to_contain_text("Text encoder")
    expect(report).to_contain_text("flux: batch split")
    expect(report.locator(".device")).to_contain_text([A, B, "RAM"])
    expect(report.locator(".verdict")).to_have_text(f"{A} and {B} computed at the same time.")
    shoot(report, page, "picture")


def test_text_from_files_stays_text(page):
    load(page, sampling(UNET))
    name = "<img src=x>"
    model = {"name": name, "mode": name, "calls": 1, "is_current": True, "is_loaded": True}
    picture = {
        "verdict": name,
        "warnings": [name],
        "models": [model],
        "devices": [{"name": name, "held": [1], "total": 2}],
    }
    job = queued(page)
    expect(page.locator(".hookparallel-report:visible .verdict")).to_contain_text("no placement")
    message = {"prompt_id": job, "node": "4", "output": {"picture": [picture]}}
    page.evaluate(
        "data => app.api.socket.dispatchEvent(new MessageEvent('message', {data}))",
        json.dumps({"type": "executed", "data": {**message, "display_node": "4"}}),
    )
    expect(page.locator(".hookparallel-report:visible .verdict")).to_have_text(name)
    expect(page.locator(".hookparallel-report img")).to_have_count(0)


OLD_WORKFLOWS = {
    "MultiGPU": [("UNETLoaderDisTorch2MultiGPU", ["flux.safetensors", "default", B, 0.001, A, "", True], {})],
    "ParallelAnything": [
        UNET,
        ("ParallelDevice", [A, 50], {}),
        ("ParallelDevice", [B, 50], {"previous_devices": (2, 0, "DEVICE_CHAIN")}),
        (
            "ParallelAnything",
            [False, True, True, False],
            {"model": (1, 0, "MODEL"), "device_chain": (3, 0, "DEVICE_CHAIN")},
        ),
    ],
    "released nodes": [UNET, ("HookParallelDonor", [A, 0.001, B, "", False], {"model": (1, 0, "MODEL")})],
}


@pytest.mark.parametrize(
    ("name", "verdict"),
    list(zip(OLD_WORKFLOWS, [f"{B} computed alone, and {A} only", "in turn", f"{A} computed alone, and {B} only"])),
)
def test_a_saved_workflow_opens_with_its_values_and_runs(page, name, verdict):
    load(page, sampling(*OLD_WORKFLOWS[name]))
    values = page.evaluate("app.graph.nodes.map(node => (node.widgets ?? []).map(widget => widget.value))")
    assert values[: len(OLD_WORKFLOWS[name])] == [node[1] for node in OLD_WORKFLOWS[name]]
    run(page)
    expect(page.locator(".hookparallel-report:visible .verdict")).to_contain_text(verdict)


def test_a_released_place_node_keeps_its_mode_and_gains_defaults(page):
    load(page, saved(UNET, LIST, SPLIT))
    assert page.evaluate("app.graph.getNodeById(3).widgets.map(widget => widget.value)") == ["batch split", 0, True]


def test_each_template_opens_laid_out_with_a_thumbnail_and_a_note(page, server):
    assert sorted(server.ask("/workflow_templates")["my-clone.v2"]) == sorted(path.stem for path in TEMPLATES)
    for path in TEMPLATES:
        page.wait_for_timeout(3000)  # the front end closes the dialog once more when the last template has loaded
        command(page, "Comfy.BrowseTemplates")
        page.get_by_role("dialog").get_by_text("my-clone.v2", exact=True).first.click()
        thumbnail = page.get_by_role("dialog").get_by_role("img", name=path.stem, exact=True)
        expect(thumbnail).to_have_js_property("naturalWidth", 400)
        shoot(page, page, "templates")
        thumbnail.click(force=True)
        expect(page.get_by_role("heading", name=path.stem, level=2).filter(visible=True).first).to_be_visible()
        nodes = page.evaluate(
            "app.graph.nodes.map(n => [n.type in LiteGraph.registered_node_types, ...n.pos, ...n.size])"
        )
        assert len(nodes) == len(json.loads(path.read_text())["nodes"]) and all(known for known, *_ in nodes)
        for (_, x, y, width, height), (_, x2, y2, width2, height2) in itertools.combinations(nodes, 2):
            assert x + width <= x2 or x2 + width2 <= x or y + height <= y2 or y2 + height2 <= y
        shoot(page, page, path.stem)
        page.keyboard.press("Escape")


@pytest.mark.parametrize("word", ["multi gpu", "offload", "vram", "distorch", "split"])
def test_search_finds_the_nodes(page, word):
    command(page, "Comfy.NewBlankWorkflow")
    command(page, "Workspace.SearchBox.Toggle")
    page.get_by_role("dialog").get_by_role("combobox").first.fill(word)
    expect(page.get_by_role("dialog").get_by_text("Place Model (hookparallel)").first).to_be_visible()
    page.keyboard.press("Escape")
