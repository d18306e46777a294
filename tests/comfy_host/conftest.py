import pytest

from tests.comfy_host.boot import boot


@pytest.fixture
def comfy():
    host = boot()
    yield host
    host.model_management.unload_all_models()
