"""A file for each family of rules. A rule is a few lines on shapes and axes, and never names a model."""

from . import attention, indexing, kernels, matrix, pictures, pointwise, reduction, shape
from .table import entry_for

__all__ = ["attention", "entry_for", "indexing", "kernels", "matrix", "pictures", "pointwise", "reduction", "shape"]
