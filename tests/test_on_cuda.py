"""Runs tests/cuda, and a job at its real size, on torch's CUDA build with its real allocators. See tests/fakecuda."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import fakecuda

pytestmark = [pytest.mark.virtual, pytest.mark.timeout(900)]
ALLOCATORS = {"default": "", "async": "backend:cudaMallocAsync", "expandable": "expandable_segments:True"}


@pytest.fixture(autouse=True)
def cuda_build():
    if reason := fakecuda.why_unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"torch's CUDA build cannot be simulated: {reason}")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_jobs_full_cards_and_giving_way(allocator):
    env = fakecuda.environment() | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
    env = {name: value for name, value in env.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--devices", "real", "tests/cuda"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


def test_sdxl_at_its_real_size_on_6_gib_run_after_run():
    from benchmarks import full_size

    found = full_size.measured("sdxl-6", "hookparallel")
    assert not found["failure"] and not found["warnings"] and max(found["seconds"]) < math.inf
    assert not any(found["refused"][1:])
