"""Whole jobs at their real sizes, run after run, on simulated cards under torch's own CUDA allocator.

Each job runs in a process of its own on tests/fakecuda, which skips large kernels, so no value is judged and seconds
are simulated. Every run must finish under ``hp.install(job, "auto")``. The figure is the last run's time over its time
on one first card that holds everything. Exits 1 if a run fails or a target is missed.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from benchmarks import common, real_size_models
from tests import fakecuda

ROOT, GIB, CARD = Path(__file__).resolve().parents[1], 2**30, "cuda:0"
FLOPS, LINK = 7e13, 1e10  # operations and bytes a second
SLOW = 4e13, 3e9  # those of a weaker second card. No card has P2P.
HOLDS_EVERYTHING = 400  # GiB
COUNTED = "seconds", "refused", "frees"  # for each run


def image(width, height, steps=4, **more):
    options = {"width": width, "height": height, "num_inference_steps": steps, "output_type": "pt", **more}
    return lambda pipe: pipe("a fox " * 20, **options)


def guided(width, height):
    return image(width, height, negative_prompt="blur", true_cfg_scale=4.0)


def video(width, height):
    return image(width, height, steps=2, num_frames=81, negative_prompt="blur")


def h3_step(*size):
    return lambda model: real_size_models.minimax_h3_step(model, *size)


def decode(vae):
    """81 frames of 832 x 480."""
    return vae.decode(torch.zeros(1, 16, 21, 60, 104, dtype=vae.dtype, device=CARD))


def text(prompt, new):
    def run(model):
        ids = torch.ones(1, prompt, dtype=torch.long, device=model.device)
        model.generate(ids, attention_mask=ids, max_new_tokens=new, do_sample=False)

    return run


@dataclass(frozen=True)
class Job:
    build: Callable[[], object]
    gib: float  # the first card's memory
    runs: tuple[Callable[[object], object], ...]
    target: float | None
    peers: tuple[str, ...] = ("diffusers", "diffusers' model offload")
    second: tuple[float, float, float] | None = None  # another card's memory, operations a second and link


SQUARE, QWEN_SQUARE = image(1024, 1024), guided(1328, 1328)
CHAT = text(512, 8), text(16_000, 8), text(512, 32), text(512, 32)
WRITING = text(64, 8), text(1, 32), text(1, 32)
BARE = ("diffusers",)  # a bare model cannot be offloaded whole
JOBS = {
    "flux-16": Job(real_size_models.flux, 16, (SQUARE, SQUARE, image(1536, 1024), SQUARE, SQUARE), 1.2),
    "flux-2048-12": Job(real_size_models.flux, 12, (image(2048, 2048),) * 3, 1.04),
    "sdxl-6": Job(real_size_models.sdxl, 6, (SQUARE, SQUARE, image(1216, 832), SQUARE, SQUARE), 1.5),
    "qwen-12": Job(real_size_models.qwen_image, 12, (QWEN_SQUARE, guided(928, 1664), QWEN_SQUARE, QWEN_SQUARE), 1.9),
    "wan-16": Job(real_size_models.wan, 16, (video(832, 480),) * 3, 1.02),
    "h3-16": Job(real_size_models.minimax_h3, 16, (h3_step(5),) * 3, 1.02, BARE),
    "wan-24-12": Job(real_size_models.wan, 24, (video(832, 480),) * 3, 0.78, second=(12, *SLOW)),
    "wan-decode-16-16": Job(lambda: real_size_models.wan().vae, 16, (decode,) * 2, 1 / 1.5, (), (16, FLOPS, LINK)),
    "h3-16-16": Job(real_size_models.minimax_h3, 16, (h3_step(5),) * 3, 0.56, BARE, (16, FLOPS, LINK)),
    "h3-15-seconds-12": Job(real_size_models.minimax_h3, 12, (h3_step(15),) * 2, 1.10, BARE),
    "h3-1080p-12": Job(real_size_models.minimax_h3, 12, (h3_step(15, 1920, 1088),) * 2, 1.10, BARE),
    "wan-720p-12": Job(real_size_models.wan, 12, (video(1280, 720),) * 2, 1.25),
    "llama-16k-8": Job(real_size_models.llama, 8, (text(16_000, 8),) * 2, 3.0, ("accelerate",)),
    "llama-12-8": Job(real_size_models.llama, 12, CHAT, 1.3, ("accelerate",), (8, *SLOW)),
    "qwen3-moe-12": Job(real_size_models.qwen3_moe, 12, WRITING, None, ("accelerate",)),
    "qwen3-moe-24": Job(real_size_models.qwen3_moe, 24, WRITING, None, ("accelerate",)),
}


def resident(subject, on_event):
    subject.to(CARD)


def with_diffusers(subject, on_event):
    from diffusers.hooks import apply_group_offloading

    options = {"offload_type": "leaf_level", "use_stream": True, "record_stream": True}
    for model in getattr(subject, "components", {"": subject}).values():
        if isinstance(model, torch.nn.Module):
            apply_group_offloading(model, torch.device(CARD), **options)


def with_model_offload(subject, on_event):
    subject.enable_model_cpu_offload(device=CARD)


def with_accelerate(room, subject, on_event):
    """Each card is filled with layers, but for ``room`` GiB, and the rest is offloaded."""
    from accelerate import dispatch_model, infer_auto_device_map

    cards = range(torch.cuda.device_count())
    memory = {card: max(0, torch.cuda.mem_get_info(card)[0] - int(room * GIB)) for card in cards} | {"cpu": 150 * GIB}
    device_map = infer_auto_device_map(subject, memory, no_split_module_classes=list(subject._no_split_modules))
    dispatch_model(subject, device_map, main_device=0)


def with_hookparallel(subject, on_event):
    import hookparallel as hp  # here, so that the others run without it

    hp.install(subject, "auto", on_event=on_event)


ACCELERATE = {f"accelerate, {room} GiB free": functools.partial(with_accelerate, room) for room in (0.5, 1, 2, 3, 4, 5)}
SET_UPS = {
    "resident": resident,
    "diffusers": with_diffusers,
    "diffusers' model offload": with_model_offload,
    **ACCELERATE,
    "hookparallel": with_hookparallel,
}


def runs_of(name, how):
    return JOBS[name].runs[-1:] if how == "resident" else JOBS[name].runs


def measured_here(name, how):
    """What ``measured`` returns, in a process that runs on fakecuda."""
    # The weights take no real RAM, so plan as on a machine that could hold them.
    ram = psutil.virtual_memory()._replace(total=160 * GIB, available=150 * GIB)
    psutil.virtual_memory = lambda: ram
    found = {key: [] for key in COUNTED} | {"failure": None, "warnings": []}

    def on_event(event):
        if event["level"] == "warning" and event["event"] not in found["warnings"]:
            found["warnings"].append(event["event"])

    subject = JOBS[name].build()
    SET_UPS[how](subject, on_event)
    for run in runs_of(name, how):
        before, failure = fakecuda.counters(), failure_of(run, subject)
        after = fakecuda.counters()
        for key in COUNTED:
            found[key].append(after.get(key, 0) - before.get(key, 0))
        if failure:
            found["seconds"][-1] = math.inf
            found["failure"] = found["failure"] or failure
    return found | {"refused_total": after.get("refused", 0), "pinned": after.get("pinned", 0)}


def failure_of(run, subject):
    """Do one run, and say what it raised and where, or return None."""
    try:
        with torch.no_grad():
            run(subject)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
    return None


def measured(name, how, allocator="", *, gib=None, flops=None, link=None):
    """Run a job in a new process.

    Args:
        name: One of ``JOBS``.
        how: One of ``SET_UPS``. "resident" does only the last run, on a card that holds everything.
        allocator: The value of ``PYTORCH_CUDA_ALLOC_CONF``.
        gib: The first card's memory, in place of the job's.
        flops: Its operations a second.
        link: Its link's bytes a second.

    Returns:
        ``seconds``, ``refused`` (allocations) and ``frees`` (calls of cudaFree), each a list with an entry for each
        run. A run that failed took infinite seconds, and ``failure`` describes the first, or is None. Also
        ``refused_total``, which includes the set-up; ``warnings``, the names of such events; and ``pinned``, in
        bytes. If the process itself failed, the counts are NaN.
    """
    gib = HOLDS_EVERYTHING if how == "resident" else gib or JOBS[name].gib
    cards = [(gib, flops or FLOPS, link or LINK)]
    if JOBS[name].second and how != "resident":
        cards.append(JOBS[name].second)
    described = ",".join(f"{size * GIB}:{speed}:{bandwidth}" for size, speed, bandwidth in cards)
    environment = fakecuda.environment(cards=described, context=4e8, workspace=8.5e6, dry_above=2e6)
    environment["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    command = [sys.executable, "-m", "benchmarks.full_size", "--here", how, name]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1])
    count, last_line = len(runs_of(name, how)), done.stderr.strip().rpartition("\n")[2]
    return {
        "seconds": [math.inf] * count,
        "refused": [math.nan] * count,
        "frees": [math.nan] * count,
        "failure": f"exit status {done.returncode}: {last_line[:200]}",
        "warnings": [],
        **dict.fromkeys(("refused_total", "pinned"), math.nan),
    }


def best_set_up(name, how, allocator, card):
    """A set-up's name and figures. accelerate gets the room with which it finishes every run, and the last soonest."""
    tried = {each: measured(name, each, allocator, **card) for each in (ACCELERATE if how == "accelerate" else [how])}
    return min(tried.items(), key=lambda each: (each[1]["seconds"].count(math.inf), each[1]["seconds"][-1]))


HEADER = (
    *("Job", "Set-up", "Target", "Ratio", "Seconds of each run", "Refused in all", "Refused in the last run"),
    *("Frees in the last run", "Pinned GB", "Notes"),
)


def cells(found, ratio):
    """The columns from "Ratio" on."""
    return (
        "fails" if math.isinf(ratio) else f"{ratio:.3f}",
        ", ".join("fails" if math.isinf(each) else f"{each:.1f}" for each in found["seconds"]),
        f"{found['refused_total']:.0f}",
        f"{found['refused'][-1]:.0f}",
        f"{found['frees'][-1]:.0f}",
        f"{found['pinned'] / 1e9:.0f}",
        "; ".join(filter(None, [*found["warnings"], found["failure"]])),
    )


def positive(text):
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def parsed_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--peer", action="store_true", help="also run diffusers' offloading, or accelerate's")
    parser.add_argument("--allocator", default="", metavar="SETTING", help="such as backend:cudaMallocAsync")
    card = parser.add_argument_group("another card", "The targets then do not apply, but every run must still finish.")
    card.add_argument("--gib", type=positive, metavar="N", help="its memory, in place of the job's")
    card.add_argument("--flops", type=positive, metavar="X", help=f"its operations a second, in place of {FLOPS:g}")
    card.add_argument("--link", type=positive, metavar="X", help=f"its link's bytes a second, in place of {LINK:g}")
    parser.add_argument("--here", choices=SET_UPS, help=argparse.SUPPRESS)  # how ``measured`` starts its process
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in JOBS]:
        parser.error(f"there is no job {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    return options


def main():
    options = parsed_options()
    if options.here:
        print(json.dumps(measured_here(options.names[0], options.here)))
        return 0
    if reason := fakecuda.why_unavailable():
        sys.exit(reason)
    card = {"gib": options.gib, "flops": options.flops, "link": options.link}
    missed = []

    def rows():  # a generator, so that each row is printed as soon as it is measured
        for name in options.names or JOBS:
            reference = measured(name, "resident", **card)
            if reference["failure"]:
                sys.exit(f"{name} fails on a card that holds everything: {reference['failure']}")
            yield name, "resident", "", *cells(reference, 1)
            for tool in (*JOBS[name].peers, "hookparallel") if options.peer else ("hookparallel",):
                how, found = best_set_up(name, tool, options.allocator, card)
                ratio = math.inf if found["failure"] else found["seconds"][-1] / reference["seconds"][-1]
                target = JOBS[name].target if how == "hookparallel" and not any(card.values()) else None
                yield name, how, f"{target:.3g}" if target else "", *cells(found, ratio)
                if how == "hookparallel" and (found["failure"] or (target and ratio > target)):
                    missed.append(name)

    common.print_table(HEADER, rows())
    if missed:
        print(f"\nMissed: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
