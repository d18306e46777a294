"""These tests run in a process of their own, which tests/test_on_cuda.py starts on the simulated CUDA cards."""

import pytest
import torch

from tests import fakecuda

collect_ignore_glob = [] if fakecuda.is_active() else ["*.py"]


@pytest.fixture(autouse=True)
def roomy_card():
    from tests.cuda.cards import card_of

    card_of(24_000)
    with torch.no_grad():
        yield
