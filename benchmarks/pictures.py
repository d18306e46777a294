"""Draws the pictures in docs/pictures, from a real plan and a real timeline."""

import io
import json
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape

import torch

import hookparallel as hp
from benchmarks import common
from hookparallel.cli import plan
from tests import vgpu

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"
CARD = {"memory": "16GiB", "flops": 8e13, "link": "12GB"}
LABELS, WIDTH, ROW = 230, 900, 34


def write_svg(name, width, height, shapes):
    style = 'font-family="monospace" font-size="13" xml:space="preserve"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {style}>'
    lines = [head, f'<rect width="{width}" height="{height}" fill="white"/>', *shapes, "</svg>\n"]
    (FOLDER / name).write_text("\n".join(lines), encoding="utf-8")


def label(x, y, text):
    return f'<text x="{x:.0f}" y="{y}">{escape(text)}</text>'


def hollow_checkpoint(path):
    """A true header, and a hole where the 24 GB would be."""
    with torch.device("meta"):
        state = common.flux(common.FULL_SIZE).state_dict()
    header, end = {}, 0
    for key, tensor in state.items():
        header[key] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.seek(0, io.SEEK_END) + end)


def draw_plan(folder):
    hollow_checkpoint(checkpoint := folder / "flux.safetensors")
    machine = {"cuda:0": CARD, "cuda:1": CARD, "cpu": {"memory": "32GiB"}}
    built = plan.models_in(plan.request_for(checkpoint, "auto", None, []))
    lines = plan.run(checkpoint, built, "auto", machine, 2, None, None).text.splitlines()
    shapes = [label(10, 22 + 17 * index, line) for index, line in enumerate(lines)]
    write_svg("plan.svg", 20 + 8 * max(map(len, lines)), 20 + 17 * len(lines), shapes)


@torch.inference_mode()
def draw_timeline(folder):
    model, inputs = common.flux(double=4, single=8), common.flux_inputs("vgpu:0", 2)
    budgets = dict.fromkeys(["vgpu:0", "vgpu:1"], int(0.7 * common.weight_bytes(model)))
    vgpu.configure(*[vgpu.Card(1e9, 1e8, 1.5e6)] * 2)
    with hp.install(model, hp.Replicate(dict.fromkeys(budgets, 1), budgets=budgets)) as installation:
        model(**inputs)
        with vgpu.measure(), installation.timeline(folder / "step.json"):  # every thread's clock starts at zero
            model(**inputs)
    events = json.loads((folder / "step.json").read_text())["traceEvents"]
    cards = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    spans = [event for event in events if event["ph"] == "X"]
    tracks, end = sorted({(s["pid"], s["cat"]) for s in spans}), max(span["ts"] + span["dur"] for span in spans)
    shapes = [label(10, 30 + ROW * row, f"{cards[card]} {track}") for row, (card, track) in enumerate(tracks)]
    for span in spans:
        x, width = (time / end * (WIDTH - LABELS - 10) for time in (span["ts"], span["dur"]))
        y = 14 + ROW * tracks.index((span["pid"], span["cat"]))
        look = f'height="22" stroke="white" fill="{"#3572a5" if span["cat"] == "compute" else "#e08a1e"}"'
        shapes.append(f'<rect x="{LABELS + x:.1f}" y="{y}" width="{width:.1f}" {look}/>')
    bottom = 24 + ROW * len(tracks)
    shapes += [label(LABELS, bottom, "0"), label(WIDTH - 140, bottom, f"{end / 1e6:.2f} s simulated")]
    write_svg("timeline.svg", WIDTH, bottom + 12, shapes)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        draw_plan(Path(temporary))
        draw_timeline(Path(temporary))
