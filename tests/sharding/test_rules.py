"""Every rule against the unsplit operation, on torch's own samples. With ``--cases 1000``, every operator is tried."""

import operator
import types
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from hookparallel.sharding.ops import Op
from hookparallel.sharding.rules.table import POINTWISE, RULES
from tests.sharding.harness import STEPS, cut_up, sharding

# These show memory that nothing has written, or that lies outside the tensor which is cut up here.
UNDEFINED = ("empty", "as_strided", "resize")
# The names under which torch has its samples for a rule, where that is another.
SAMPLED_AS = {
    *("softmax", "log_softmax", "linalg.vector_norm", "__getitem__", "interpolate", "pad", "max_pool2d", "einsum"),
    *("adaptive_avg_pool2d", "float", "view", "reshape", "chunk", "expand", "unfold", "index_put", "where", "add"),
    *("mul", "div", "addcmul", "lerp", "clamp", "pow", "rsqrt", "tanh", "eq", "contiguous", "new_zeros", "split"),
}
# torch has no samples of these on the CPU, or none that reach the operator by itself.
UNSAMPLED = {"_int_mm", "_scaled_mm", "convolution", "copy_", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"}
UNSAMPLED |= {"cudnn_convolution"}
MESHES = [([("cpu", 2), ("cpu", 1)], 1), ([("cpu", 1)], 3)]  # some of these operators crash a virtual card


def operators(everything):
    from torch.testing._internal.common_methods_invocations import op_db

    names = SAMPLED_AS | {name.strip("_") for name in RULES}
    for info in op_db:
        is_wanted = everything or info.name.removeprefix("nn.functional.").strip("_") in names or info.name in names
        if (
            is_wanted
            and torch.float32 in info.supported_dtypes("cpu")
            and not any(word in info.name for word in UNDEFINED)
        ):
            yield info


def own_operators():
    """For rules that none of torch's samples reach."""
    from torch.testing._internal.opinfo.core import SampleInput

    def info(name, op, *samples):
        made = [SampleInput(first, args=tuple(args)) for first, *args in samples]
        return types.SimpleNamespace(name=name, op=op, inplace_variant=None, sample_inputs=lambda *_: made)

    yield info("_safe_softmax", torch.ops.aten._safe_softmax, *[(torch.randn(4, 5, 3), dim) for dim in (-1, 0, 1)])
    yield info("roll", torch.roll, *[(torch.randn(4, 5, 3), 2, dim) for dim in (-1, 0, (1,))])
    yield info("index", operator.getitem, *[(torch.randn(5, 3), torch.randint(-5, 5, size)) for size in ((7,), (3, 4))])


def outcome(function, sample, mesh=None, which=None, axis=None):
    """The result and the arguments afterwards, with one of those cut along an axis."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    own = [each.clone(memory_format=torch.contiguous_format) if is_dense(each) else each for each in leaves]
    torch.manual_seed(0)
    if mesh is None:
        first, args, kwargs = pytree.tree_unflatten(own, spec)
        return function(first, *args, **kwargs), own
    with sharding(*mesh) as call:
        own[which] = cut_up(call, own[which], axis)
        first, args, kwargs = pytree.tree_unflatten(own, spec)
        result = function(first, *args, **kwargs)
    return result, own


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def tensors_of(value):
    return [each for each in pytree.tree_leaves(value) if isinstance(each, (torch.Tensor, int, float))]


@pytest.mark.timeout(3000)
@torch.no_grad()
def test_every_rule_gives_what_the_whole_operation_gives(request):
    warnings.simplefilter("ignore")
    everything, faults, turn = request.config.getoption("--cases") >= 1000, {}, 0
    split = set()
    for info in [*operators(everything), *own_operators()]:
        samples = list(info.sample_inputs("cpu", torch.float32))
        for sample in samples[:: max(1, len(samples) // (12 if everything else 6))]:
            leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
            dense = [at for at, leaf in enumerate(leaves) if is_dense(leaf) and leaf.numel()][:4]
            cuts = [(at, axis) for at in dense for axis, length in enumerate(leaves[at].shape) if length > 1]
            for function in filter(None, (info.op, info.inplace_variant)):
                try:
                    wanted = tensors_of(outcome(function, sample))
                except Exception:
                    continue
                for which, axis in cuts:
                    turn += 1
                    try:
                        with torch.inference_mode(turn % 3 == 0), torch.no_grad():
                            found = tensors_of(outcome(function, sample, MESHES[turn % 2], which, axis))
                        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3, equal_nan=True)
                    except Exception as error:
                        shapes = [getattr(leaf, "shape", leaf) for leaf in leaves]
                        faults.setdefault(info.name, f"{shapes}, {which} on axis {axis}, turn {turn}: {error!r:.200}")
        split |= {key[0] for key, step in STEPS.items() if step and isinstance(key[0], Op)}
        STEPS.clear()  # or the dispatcher would, at any moment, once there are many
    assert not faults, "\n".join(f"{name}: {fault}" for name, fault in faults.items())
    names = {op.name for op in split}
    unsplit = {name for name in RULES if "::" not in name and name not in names and name.rstrip("_") not in names}
    assert unsplit - UNSAMPLED - {POINTWISE, "empty_like"} == set()
    assert any(op.is_pointwise for op in split)
