"""Ctrl-C at any point in the library's own code."""

import contextlib
import gc
import itertools
import sys
from pathlib import Path

import pytest
import torch

import hookparallel as hp
from tests.support.rig import B, allocated, vgpu
from tests.support.subjects import MODES, Subject

LIBRARY = str(Path(hp.__file__).parent)
FINALIZERS = "_forget", "_on_freed", "<genexpr>"
POINTS = 150  # for each mode, spread evenly over a call; --cases raises it


@contextlib.contextmanager
def interrupted_at(point):
    """Python delivers a signal as a function starts, or as a call returns. Yields the count of such points."""
    counter = itertools.count(1)

    def count(frame, event, argument):
        is_point = event in ("call", "c_return") and frame.f_code.co_filename.startswith(LIBRARY)
        # Python drops what a finalizer raises.
        if is_point and next(counter) == point and frame.f_code.co_name not in FINALIZERS:
            raise KeyboardInterrupt

    sys.setprofile(count)
    try:
        yield counter
    finally:
        sys.setprofile(None)


@pytest.mark.virtual
@pytest.mark.parametrize("mode", MODES)
def test_an_interrupt_anywhere_costs_one_call(mode, tmp_path, events, request):
    subject = Subject(mode, tmp_path)
    floor, streams = allocated(collect=True), [torch.accelerator.current_stream(index) for index in range(2)]
    installation = subject.install(on_event=events)
    objects = list(subject.model.parameters())
    subject.check()
    with interrupted_at(None) as counter:
        subject.call()
    total = next(counter)
    step = max(1, total * 100 // (POINTS * request.config.getoption("--cases")))
    for turn, point in enumerate(range(1, total, step)):
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(point):
            subject.call()
        assert [torch.accelerator.current_stream(index) for index in range(2)] == streams, point
        if turn % 2:
            installation.recover()
            assert all(now is then for now, then in zip(subject.model.parameters(), objects)), point
        subject.check()
        assert vgpu.take_races() == [], point
        assert not torch._C._len_torch_function_stack() and torch.accelerator.current_device_index() == 0, point
    assert len(events.named("recovered")) > 20 and not events.named("weights_changed")
    subject.uninstall()
    del objects
    gc.collect()
    assert allocated() == floor


@pytest.mark.virtual
@pytest.mark.parametrize("mode", ["streamed batch", "streamed micro-batches", "tokens", "batch", "slices", "replicas"])
def test_an_interrupt_in_the_first_call_costs_one_call(mode, request):
    def placed():
        subject = Subject(mode, None)
        return subject, subject.install()

    placed()[0].call()
    subject, _ = placed()
    with interrupted_at(None) as counter:
        subject.call()
    total = next(counter)
    for point in range(1, total, max(1, total * 2 // request.config.getoption("--cases"))):
        subject, installation = placed()
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(point):
            subject.call()
        subject.check()
        assert vgpu.take_races() == [] and installation.report()["devices"][B]["share"], point
        assert torch._dynamo.eval_frame._stance.stance == "default", point
        assert not torch.overrides._get_current_function_mode_stack(), point
        subject.uninstall()
