import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        choices=["virtual", "real", "one-virtual"],
        default="virtual",
        help="real: this machine's cards, with cpu as the second if it has one. one-virtual: a rehearsal of that.",
    )
    parser.addoption("--cases", type=int, default=100, help="how many random cases the property test runs")


def pytest_configure(config):
    os.environ["TEST_DEVICES"] = config.getoption("--devices")
    torch.set_num_threads(1)
    from tests.support import rig  # builds the virtual GPUs once, before any worker needs them

    if not rig.CARDS:
        raise pytest.UsageError("--devices real needs a GPU, and torch sees none. Leave it out to use virtual GPUs.")
    config.addinivalue_line("markers", "virtual: needs the virtual GPUs' clock, memory limits or faults")
    config.addinivalue_line("markers", "cards(count): needs this many GPUs")


def pytest_runtest_setup(item):
    from tests.support import rig

    if item.get_closest_marker("virtual") and not rig.SIMULATED:
        pytest.skip("needs the four virtual GPUs")
    if (marker := item.get_closest_marker("cards")) and marker.args[0] > len(rig.CARDS):
        pytest.skip(f"needs {marker.args[0]} GPUs")


def pytest_collection_finish():
    gc.freeze()  # so that a collection in a test does not walk the libraries' objects


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The same for what the libraries have imported since."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with them at the end."""
    items.sort(key=lambda item: item.path.name != "test_on_cuda.py")


@pytest.fixture(autouse=True)
def clean_machine():
    """Every test fails on a race, and on a mode or current device that it leaves behind."""
    from hookparallel.hooks.registration import owner_of
    from hookparallel.memory.manager import MANAGER
    from tests.support import rig

    torch.manual_seed(0)
    if rig.vgpu:
        rig.vgpu.configure()
        torch.ops.vgpu.disown()  # so that no test depends on what earlier ones have left on a card
    yield
    assert not torch._C._len_torch_function_stack()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
    assert torch.accelerator.current_device_index() == 0
    if rig.vgpu:
        assert rig.vgpu.take_races() == []
    assert all(owner_of(tenant.model) for tenant in MANAGER.others()), (
        "a model is still on record after it was uninstalled"
    )
    MANAGER.__init__()  # a model that is left placed would share cards, pins and measurements with the next test


@pytest.fixture
def events():
    from tests.support.rig import Log

    return Log()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def cards(monkeypatch):
    """Gives each card so many bytes, beside whatever other tests have left there."""
    from tests.support.rig import allocated, pretend_total, vgpu

    def configure(*sizes, **speeds):
        taken = allocated(collect=True)
        vgpu.configure(*(vgpu.Card(before + size, **speeds) for before, size in zip(taken, sizes)))
        pretend_total(monkeypatch, sizes[0])

    return configure
