"""Quantized files of a Wan at its real width: the bytes that are held, and the memory that loading takes."""

import logging
import sys
import tempfile
import time
from pathlib import Path

import comfy_kitchen  # noqa: F401 (so that its import is not measured)
import torch
from diffusers import WanTransformer3DModel

import hookparallel as hp
from benchmarks import common, disk
from tests.checkpoint.single_files import FAMILIES, pack, save

CONFIG = {"num_layers": 2}  # of Wan 14B's 40
FORMATS = {"int8, rotated": "int8 rotated", "fp8": "e4m3", "nvfp4": "nvfp4", "mxfp8": "mxfp8"}


def generate(folder, layout):
    """Writes a file in the makers' layout. Returns the bytes of its largest tensor."""
    with torch.device("meta"):
        model = WanTransformer3DModel(**CONFIG)
    model.save_config(folder)
    state = {
        FAMILIES["wan"].renamed(key): torch.empty(value.shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)
        for key, value in model.state_dict().items()
    }
    tensors = pack(state, [layout])[0] if layout else state
    save(tensors, folder / "wan.safetensors")
    return max(tensor.nbytes for tensor in tensors.values())


def measure(folder, budget, quantize):
    """The bytes of weights, the peak growth of memory, and the seconds."""
    logging.disable(logging.WARNING)
    cls = WanTransformer3DModel
    growth, began = disk.Growth(), time.perf_counter()
    placement = hp.Offload("cpu", {"cpu": budget, "disk": "*"})
    model = hp.from_pretrained(cls, folder / "wan.safetensors", placement, dtype=torch.bfloat16, quantize=quantize)
    peak, seconds = growth.peak, time.perf_counter() - began
    return sum(row["weight_bytes"] for row in hp.installation_of(model).report()["devices"].values()), peak, seconds


def main():
    rows, missed = [], False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = [(label, layout, None) for label, layout in FORMATS.items()]
        for label, layout, quantize in [
            *cases,
            *((f'bf16, quantize="{kind}"', None, kind) for kind in ("int8", "fp8")),
        ]:
            largest = disk.alone(generate, folder, layout)
            size = (folder / "wan.safetensors").stat().st_size
            # What is quantized as it loads is in no file, so RAM must hold it.
            budget = int(size * (0.65 if quantize else 0.75))
            held, peak, seconds = disk.alone(measure, folder, budget, quantize)
            missed |= held > 1.1 * size or peak > budget + largest
            megabytes = (f"{each / 1e6:.0f}" for each in (size, budget, peak, budget + largest))
            rows.append((label, f"{held / size:.2f}", *megabytes, f"{seconds:.1f}"))
    header = "File", "Held over file", "File (MB)", "Budget (MB)", "Memory growth (MB)", "Target (MB)", "Load (s)"
    common.print_table(header, rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
