"""A file for each family of rules. A rule is a few lines on shapes and axes, and never names a model."""

from . import arithmetic, attention, indexing, kernels, pictures, shape
from .table import entry_for

__all__ = ["arithmetic", "attention", "entry_for", "indexing", "kernels", "pictures", "shape"]
