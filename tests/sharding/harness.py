"""Running any function with sharded tensors, with no model."""

import contextlib

import torch

from hookparallel.devices.timeline import Timeline
from hookparallel.devices.transfer import TransferEngine
from hookparallel.events import Events
from hookparallel.hooks.parallel.sharded.modes import FunctionMode, ShardingMode
from hookparallel.sharding.call import ShardedCall
from hookparallel.sharding.mesh import Mesh
from hookparallel.sharding.overlap import HeldBack
from hookparallel.sharding.partition import Cut, in_turn
from hookparallel.sharding.seeds import Seeds
from hookparallel.utils.sizes import apportion

STEPS = {}  # shared by all calls, so that a signature which is too coarse shows


class AlwaysHeldBack(HeldBack):
    is_worthwhile = property(lambda self: True, lambda self, value: None)


@contextlib.contextmanager
def sharding(shares, slices=1, rows=None, held=HeldBack):
    """``shares`` are pairs of a device and its share."""
    transfers, timeline = TransferEngine(Events(), {}), Timeline()
    mesh = Mesh([torch.device(card) for card, _ in shares], slices, transfers, timeline)
    call = ShardedCall(mesh, Seeds(mesh, [share for _, share in shares], rows), transfers, timeline, held(set()))
    mode = call.mode = ShardingMode(lambda: True, call, STEPS, lambda: None)
    functions, completed = FunctionMode(lambda: True, mode.dispatcher), False
    mode.start()
    functions.switch(True)
    try:
        yield call
        call.finish(mesh.cards[0])
        completed = True
    finally:
        functions.stop()
        mode.stop()
        call.close(completed)


def cut_up(call, tensor, axis):
    parts = call.mesh.size * call.mesh.slices
    cut = Cut(axis - tensor.dim(), in_turn(apportion(tensor.shape[axis], [2] + [1] * (parts - 1), least=(1, 1))))
    with call.direct():
        return call.launch(
            torch.clone, call.rows([tensor], [(0, cut.axis)], cut, tensor.device, ""), cut, tensor.device
        )
