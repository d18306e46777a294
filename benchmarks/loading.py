"""A generated Flux pipeline, loaded and run on the CPU under a RAM budget of a quarter of its size."""

import argparse
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
from pathlib import Path

import diffusers
import torch
import transformers

import hookparallel as hp
from benchmarks import common, disk
from tests.support import pipelines

LOADS = 5
WIDE = {**common.SMALL, "attention_head_dim": 128, "num_attention_heads": 8, "axes_dims_rope": (16, 56, 56)}
T5 = {"vocab_size": 32_128, "d_model": 1024, "d_kv": 64, "num_heads": 16, "d_ff": 4096, "num_layers": 12}


def generate(folder):
    """Returns the bytes of each model, those of the largest tensor, and the image."""
    pipe = pipelines.built(pipelines.flux, t5=T5)
    pipe.register_modules(transformer=common.flux({**WIDE, "joint_attention_dim": 1024}, double=8, single=16))
    pipe.save_pretrained(folder, max_shard_size="1GB")
    models = pipelines.models_of(pipe)
    largest = max(parameter.nbytes for model in models.values() for parameter in model.parameters())
    return {name: common.weight_bytes(model) for name, model in models.items()}, largest, pipelines.run(pipe).tolist()


def ours(folder, sizes, budget):
    return hp.from_pretrained(diffusers.FluxPipeline, folder, hp.Auto({"cpu": budget, "disk": "*"}))


def theirs(folder, sizes, budget):
    """A pipeline takes no device map with a disk, so each large model is loaded by itself, with its part of the RAM."""
    classes = {"text_encoder_2": transformers.T5EncoderModel, "transformer": diffusers.FluxTransformer2DModel}
    models = {
        name: cls.from_pretrained(
            folder / name,
            device_map="auto",
            max_memory={"cpu": budget * sizes[name] // sum(sizes.values())},
            offload_folder=folder / "offload" / name,
        )
        for name, cls in classes.items()
    }
    return diffusers.FluxPipeline.from_pretrained(folder, **models)


def measure(load, folder, sizes, budget, expected):
    """The peak growth of memory, and the seconds of the load and of the first image."""
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    pipelines.run(pipelines.built(pipelines.flux))  # so that neither pays for imports
    growth, began = disk.Growth(), time.perf_counter()
    pipe = load(folder, sizes, budget)
    loaded = time.perf_counter()
    pipe.set_progress_bar_config(disable=True)
    torch.testing.assert_close(pipelines.run(pipe), torch.tensor(expected), atol=1e-4, rtol=0)
    return growth.peak, loaded - began, time.perf_counter() - loaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the drive to measure, with 7 GB free")
    multiprocessing.set_forkserver_preload(["accelerate", "hookparallel", "tests.support.pipelines"])
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as name:
        folder = Path(name)
        sizes, largest, expected = disk.alone(generate, folder)
        budget = sum(sizes.values()) // 4
        runs = [
            [disk.alone(measure, load, folder, sizes, budget, expected) for load in (ours, theirs)]
            for _ in range(LOADS)
        ]
    found = [(max(run[0] for run in own), *map(statistics.median, list(zip(*own))[1:])) for own in zip(*runs)]
    allowed = 1.1 * budget + largest
    print(f"{sum(sizes.values()) / 1e9:.2f} GB under {budget / 1e6:.0f} MB; the target is {allowed / 1e6:.0f} MB.")
    common.print_table(
        ("", "Memory growth (MB)", "Load (s)", "First image (s)"),
        [
            (name, f"{peak / 1e6:.0f}", f"{load:.2f}", f"{image:.2f}")
            for name, (peak, load, image) in zip(("hookparallel", "accelerate"), found)
        ],
    )
    return int(found[0][0] > allowed or found[0][1] > found[1][1])


if __name__ == "__main__":
    sys.exit(main())
