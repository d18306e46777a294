"""What transformers and diffusers know about their checkpoints. Each is imported only for a model of its own."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


@contextlib.contextmanager
def parameters_on_meta(dtype: torch.dtype) -> Iterator[None]:
    """Put the parameters of new modules on meta. Buffers keep their values, since some are never saved."""
    thread = threading.get_ident()
    earlier = torch.get_default_dtype()

    def to_meta(module: nn.Module, name: str, value: Tensor) -> Any:
        if threading.get_ident() != thread or value.is_meta:
            return None
        return nn.Parameter(value.to("meta"), value.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta), torch.inference_mode(False):
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(earlier)
