"""The size of a call, as everything that plans memory or time measures it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..utils import trees
from . import traits
from .batch_spec import BatchSpec

Shapes = tuple[tuple[int, ...], ...]


class CallSize(NamedTuple):
    shapes: Shapes  # of each input, and for each whole number and switch among them. A cache is left out.
    cache_bytes: int  # of a cache that the call is given, which grows with every token or frame
    batch: int
    tokens: int  # a guess, for one sample. Those in a KV cache are not computed again.
    float_bytes: int  # of its largest input of floats
    is_picture: bool  # an input has rows and columns
    has_latents: bool  # as a denoiser's calls have, and a language model's have not


def size_of_call(arguments: Mapping[Any, Any], rows: BatchSpec) -> CallSize:
    caches = [name for name, value in arguments.items() if traits.is_cache(value) or traits.names_a_cache(str(name))]
    cache_bytes = sum(tensor.nbytes for tensor in trees.tensors([arguments[name] for name in caches]))
    given = {name: value for name, value in arguments.items() if name not in caches}
    data = trees.tensors([value for name, value in given.items() if not traits.describes_tokens(str(name))])
    batch, tokens = max(rows.batch(given), 1), 0
    for tensor in data:
        if tensor.dim() > 1 and tensor.shape[0] == batch:
            is_sequence = tensor.dim() == 3 or (tensor.dim() == 2 and not tensor.is_floating_point())
            tokens += tensor.shape[1] if is_sequence else math.prod(tensor.shape[2:]) // 4  # patches of two by two
    inputs = data if cache_bytes else trees.tensors(given)  # a mask grows with the cache
    shapes = [tuple(tensor.shape) for tensor in inputs]
    shapes += [(value,) for value in given.values() if type(value) is int]
    # A switch gets a rank, so that calls which differ in one are never alike.
    shapes += [(1,) * value for value in [*given.values(), cache_bytes > 0] if type(value) is bool]
    floats = [tensor for tensor in inputs if tensor.is_floating_point()]
    float_bytes = max((tensor.nbytes for tensor in floats), default=0)
    rank = max((tensor.dim() for tensor in floats), default=0)
    return CallSize(tuple(shapes), cache_bytes, batch, max(tokens, 1), float_bytes, rank > 3, rank > 2 and not caches)


def size_of_example(example: Any) -> tuple[int, int]:
    """The batch and the tokens of a call's arguments as a user gives them: a dict, a tuple or one value."""
    if not isinstance(example, Mapping):
        example = dict(enumerate(example if isinstance(example, tuple) else [example]))
    size = size_of_call(example, BatchSpec())
    return size.batch, size.tokens


def growth(shapes: Shapes, known: Shapes) -> float:
    """How many times larger than ``known`` its most enlarged input is. An axis that shrinks makes up for none."""
    if list(map(len, shapes)) != list(map(len, known)):
        return math.inf
    ratios = (math.prod(max(1, new / max(1, old)) for new, old in zip(*pair)) for pair in zip(shapes, known))
    return max(ratios, default=1)
