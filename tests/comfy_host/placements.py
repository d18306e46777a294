"""The placements that most tests in ComfyUI try."""

import torch

import hookparallel as hp
from hookparallel.comfy import place, report
from tests.support import models
from tests.support.rig import A, B, places

MODES = ["pipeline", "donor", "ram", "batch"]


def placed(patcher, mode, **options):
    budget = patcher.model_size() * 2 // 3
    request = {"donor": hp.Offload(A, {A: budget, B: "*"}), "ram": hp.Offload(A, {A: budget, "cpu": "*"})}
    return place(patcher, request.get(mode) or models.placement(mode, torch.nn.Module()), **options)


def assert_really_placed(patcher, mode):
    found = report(patcher)
    computing = {name for name, row in found["devices"].items() if row["block_calls"]}
    resting = {"ram": {A, "cpu"}, "batch": {A}}.get(mode, {A, B})
    assert places(patcher.model.diffusion_model) == resting
    assert computing == ({A, B} if mode in ("pipeline", "batch") else {A})
    assert not found["warnings"]
