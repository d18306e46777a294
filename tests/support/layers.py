"""A layer in each quantized format."""

import functools

import torch
from torch import nn
from torch.nn import functional

import hookparallel as hp
from tests.support.models import Toy
from tests.support.rig import A

WIDTH = 256


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def payload():
    return torch.randint(-100, 100, (WIDTH, WIDTH), dtype=torch.int8)


class Siblings(nn.Module):
    def __init__(self, names=("weight_scale", "weight_scale_2", "input_scale")):
        super().__init__()
        self.weight, self.names = frozen(torch.randn(WIDTH, WIDTH).to(torch.float8_e4m3fn)), names
        for name in names:
            setattr(self, name, frozen(torch.rand(()) / 4 + 0.2))
        self.register_buffer("comfy_quant", torch.tensor(list(b'{"format": "fp8"}'), dtype=torch.uint8))

    def forward(self, x):
        assert {tensor.device for tensor in self.state_dict().values()} == {x.device}
        return functional.linear(
            x, functools.reduce(torch.mul, map(self.get_parameter, self.names), self.weight.float())
        )


class Gptq(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {
            "qweight": payload().int(),
            "qzeros": payload()[:2].int(),
            "scales": torch.rand(2, WIDTH).half() / 500,
        }
        for name, tensor in {**shapes, "g_idx": torch.arange(WIDTH, dtype=torch.int32) % 2}.items():
            self.register_buffer(name, tensor)

    def forward(self, x):
        return x @ ((self.qweight - self.qzeros[self.g_idx]) * self.scales[self.g_idx].float())


class Packed(torch.Tensor):
    """Like GGUF's: bytes, with a logical shape and the rest in attributes."""

    @property
    def shape(self):
        return getattr(self, "tensor_shape", self.size())


class Gguf(nn.Module):
    def __init__(self):
        super().__init__()
        weight = payload().flatten().as_subclass(Packed)
        weight.tensor_shape, weight.patches = torch.Size([WIDTH, WIDTH]), [(torch.rand(WIDTH, 1) / 500, "scale")]
        self._parameters["weight"] = weight

    def forward(self, x):
        assert isinstance(self.weight, Packed)
        return functional.linear(
            x, self.weight.as_subclass(torch.Tensor).view(self.weight.shape) * self.weight.patches[0][0]
        )


class LateState(nn.Module):
    """A scale that is made on the first call, inside a plain object."""

    class State:
        scale = None

    def __init__(self):
        super().__init__()
        self.weight, self.state = frozen(payload()), self.State()

    def _apply(self, *args, **kwargs):
        self.moves = getattr(self, "moves", 0) + 1
        return super()._apply(*args, **kwargs)

    def forward(self, x):
        if self.state.scale is None:
            self.state.scale = 1 / self.weight.float().abs().sum(1, keepdim=True)
        return functional.linear(x, self.weight * self.state.scale)


class Hidden:
    """A format that keeps its tensors where no search finds them."""

    def __init__(self, values, scale):
        self.unpack = lambda: (values, scale)


hp.register_format(Hidden, tensors=lambda weight: weight.unpack(), rebuild=lambda weight, tensors: Hidden(*tensors))


class Registered(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed = Hidden(payload(), torch.rand(WIDTH, 1) / 500)

    def _apply(self, move):
        self.packed = Hidden(*map(move, self.packed.unpack()))

    def forward(self, x):
        return functional.linear(x, torch.mul(*self.packed.unpack()))


def kitchen(layout, **options):
    from comfy_kitchen.tensor import QuantizedTensor

    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight = frozen(QuantizedTensor.from_float(layer.weight.detach(), layout, **options))
    return layer


def torchao(config):
    from torchao import quantization

    layer = nn.Linear(WIDTH, WIDTH)
    quantization.quantize_(layer, getattr(quantization, config)())
    return layer


def bitsandbytes(bits):
    import bitsandbytes as bnb

    if bits == 4:
        return bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4", compute_dtype=torch.float32).to("cpu")
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu")


IN_FILES = {
    "siblings": Siblings,
    "legacy scaled fp8": lambda: Siblings(("scale_weight", "scale_input")),
    "gptq": Gptq,
    "kitchen fp8": lambda: kitchen("TensorCoreFP8Layout"),
    "kitchen mxfp8": lambda: kitchen("TensorCoreMXFP8Layout"),
    "kitchen nvfp4": lambda: kitchen("TensorCoreNVFP4Layout"),
    "kitchen int8": lambda: kitchen("TensorWiseINT8Layout"),
    "kitchen int8 convrot": lambda: kitchen("TensorWiseINT8Layout", per_channel=True, convrot=True),
    "kitchen w4a4": lambda: kitchen("TensorCoreConvRotW4A4Layout"),
    "kitchen w4a8": lambda: kitchen("AsymW4A8Int8Layout"),
    "torchao int8": lambda: torchao("Int8WeightOnlyConfig"),
    "torchao float8": lambda: torchao("Float8WeightOnlyConfig"),
}
LAYERS = {
    **IN_FILES,
    "gguf": Gguf,
    "late state": LateState,
    "registered": Registered,
    "bitsandbytes nf4": lambda: bitsandbytes(4),
    "bitsandbytes int8": lambda: bitsandbytes(8),
}


def build(name):
    torch.manual_seed(1)
    return Toy(LAYERS[name], count=4).requires_grad_(False)


def on_the_first_card(model, name):
    for block in model.blocks:  # in these two formats, .to() leaves the tensors in attributes behind
        old = getattr(block, "weight", None)
        if name == "gguf":
            block._parameters["weight"] = new = old.as_subclass(torch.Tensor).to(A).as_subclass(Packed)
            new.tensor_shape, new.patches = old.tensor_shape, [(old.patches[0][0].to(A), "scale")]
        elif name == "bitsandbytes int8":
            payload = old.data.to(A)
            block.weight = type(old)(payload, requires_grad=False, CB=payload, SCB=old.SCB.to(A))
    return model.to(A)
