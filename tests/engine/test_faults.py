"""A failure at every allocation and copy in turn; long runs; and threads."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import hookparallel as hp
from tests.support import models
from tests.support.models import Block, Toy, sample
from tests.support.rig import A, B, allocated, assert_same, reference, snapshot, vgpu
from tests.support.subjects import MODES, Subject


def each_fault(action, prepare=lambda: None):
    """Yields what ``action`` returned, or None if it raised, with its first, second, ... fault point failing."""
    for count in itertools.count(1):
        prepare()
        result = None
        with vgpu.failing(count) as reached:
            try:
                result = action()
            except RuntimeError as error:
                if "(injected)" not in str(error) and "(pinned host memory)" not in str(error):
                    raise
        yield result
        if not reached[0]:
            assert count > 2
            return


@pytest.mark.virtual
@pytest.mark.parametrize("mode", [*MODES, "auto"])
def test_a_fault_anywhere_in_an_install(mode, tmp_path):
    subject = Subject(mode, tmp_path)
    floor = allocated(collect=True)
    for installed in each_fault(subject.install):
        if installed is None:
            assert snapshot(subject.model) == subject.before
            subject.install()
        subject.check()
        subject.uninstall()
        assert allocated() == floor or allocated(collect=True) == floor


@pytest.mark.virtual
@pytest.mark.parametrize("mode", ["pipeline", "donor", "ram", "batch"])
def test_a_fault_anywhere_in_a_change_of_placement(mode, tmp_path):
    subject = Subject(mode, tmp_path)
    first = {"": B, "blocks.0": {"compute": A, "store": "cpu"}}
    for _ in each_fault(subject.install, lambda: hp.install(subject.model, first)):
        subject.check()
    subject.uninstall()


@pytest.mark.virtual
@pytest.mark.parametrize("warm", [False, True], ids=["first call", "later call"])
@pytest.mark.parametrize("mode", MODES)
def test_a_fault_anywhere_in_a_call(mode, warm, tmp_path):
    subject = Subject(mode, tmp_path)

    def prepare():
        subject.install()
        if warm:
            subject.check()

    for output in each_fault(subject.call, prepare):
        if output is not None:
            assert_same(output, subject.expected, exact=False)
        subject.check()
    subject.uninstall()


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("mode", "start"),
    # From RAM back to RAM, nothing can fail.
    [pair for pair in itertools.product(MODES, ["cpu", B]) if pair[0] != "disk" and pair != ("all streamed", "cpu")],
)
def test_a_fault_anywhere_in_an_uninstall(mode, start, tmp_path):
    subject = Subject(mode, tmp_path, start)
    for _ in each_fault(lambda: hp.uninstall(subject.model), subject.install):
        if hp.installation_of(subject.model):
            subject.check()
        subject.uninstall()


def usage():
    process = psutil.Process()
    handles = process.num_handles() if psutil.WINDOWS else process.num_fds()
    return *allocated(collect=True), threading.active_count(), handles, len(gc.get_objects())


@pytest.mark.parametrize("mode", ["pipeline", "donor", "disk", "streamed batch", "tokens", "micro-batches"])
def test_soak(mode, tmp_path):
    subject = Subject(mode, tmp_path)

    def cycle():
        subject.install()
        subject.call()
        hp.uninstall(subject.model)

    for prepare, step, count in [(cycle, cycle, 200), (subject.install, subject.call, 1000)]:
        prepare()
        for _ in range(5):
            step()
        *held, objects = usage()
        for _ in range(count):
            step()
        *later, more = usage()
        assert all(now <= then for now, then in zip(later, held)) and more - objects < count
    subject.check()
    subject.uninstall()


@pytest.mark.parametrize("mode", MODES)
def test_two_threads_get_right_answers_or_a_clear_refusal(mode, tmp_path):
    subject = Subject(mode, tmp_path)
    subject.install()

    def work():
        answers = 0
        for _ in range(30):
            try:
                subject.check()
                answers += 1
            except hp.HookParallelError as error:
                assert "while a call is running" in str(error)
        return answers

    with ThreadPoolExecutor(2) as pool:
        assert sum(job.result() for job in [pool.submit(work), pool.submit(work)])
    subject.check()
    subject.uninstall()


@pytest.mark.parametrize("mode", ["pipeline", "donor", "batch"])
def test_two_models_share_the_cards_and_one_calls_the_other(mode):
    inner, x = Toy(), sample()

    class Calling(Block):
        def forward(self, x):
            return super().forward(x) + inner(x.to(A)).to(x.device)

    outer = Toy(Calling)
    inner.to(A)
    expected = reference(outer, x), reference(inner, x)
    models.place(mode, inner), models.place("ram" if mode == "pipeline" else "pipeline", outer)
    with torch.no_grad():
        for _ in range(2):
            assert_same((outer(x), inner(x)), expected, exact=False)
