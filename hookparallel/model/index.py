"""Every tensor that a model holds: in which slots, as which weights, over which memory."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import HookParallelError
from ..placement.model_spec import ModelSpec, TensorSpec, Unit
from ..utils import torch_compat, trees
from ..utils.fqn import ancestors, display_name
from . import aliases, foreign_hooks, formats, traits
from .packed import PackedWeight

MAX_MODULES = 1_000_000
MAX_NESTING = 100
MODULE_FIELDS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
ATTRIBUTE_DEPTH = 5


@dataclass(eq=False, slots=True)
class Region:
    """One stretch of memory, and the weights that use it."""

    key: int
    tensor: Tensor
    weights: list[Weight] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Weight:
    """One object in a model, such as a Parameter, with the memory of its payload and of any scales inside it."""

    value: Any
    regions: list[Region]
    slots: list[Slot] = field(default_factory=list)
    window: aliases.Window | None = None  # for a view of a part of its one region
    is_alias: bool = False  # a parameter or buffer shares its memory

    @property
    def name(self) -> str:
        return self.slots[0].full_name

    @property
    def is_attribute(self) -> bool:
        """Whether only plain attributes hold it. Other code may share it, so a copy replaces it when it moves."""
        return not self.is_alias and all(slot.kind == "attribute" for slot in self.slots)

    def over(self, memory: Mapping[Region, Tensor]) -> list[Tensor]:
        """Return the weight's tensors as they would be if each region in ``memory`` were moved there."""
        tensors = [memory.get(region, region.tensor) for region in self.regions]
        return tensors if self.window is None else [self.window.onto(tensors[0])]

    def version_sources(self) -> list[Tensor]:
        """Return the tensors whose version counters show edits."""
        candidates = [region.tensor for region in self.regions]
        shares_a_region = formats.is_plain(self.value) and len(self.regions[0].weights) > 1
        if shares_a_region or (isinstance(self.value, Tensor) and formats.is_wrapper(self.value)):
            candidates.append(self.value)
        return [tensor for tensor in candidates if not tensor.is_inference()]


@dataclass(eq=False, slots=True)
class Slot:
    """A place that holds a weight. ``route`` leads from the module's ``__dict__`` to it."""

    path: str  # of its unit
    owner: str  # the path of its module
    module: nn.Module
    route: trees.Path
    kind: str  # "parameter", "buffer" or "attribute"
    weight: Weight
    streams: bool = True

    @property
    def name(self) -> str:
        return trees.dotted(self.route) if self.kind == "attribute" else self.route[1]

    @property
    def full_name(self) -> str:
        return f"{self.owner}.{self.name}".lstrip(".")

    @property
    def is_saved(self) -> bool:
        return self.kind != "attribute" and self.name not in self.module._non_persistent_buffers_set

    def holder(self) -> Any:
        """Return the container that the last step of the route indexes."""
        return trees.get_at(vars(self.module), self.route[:-1])

    def put(self, value: Any) -> None:
        trees.put_at(vars(self.module), self.route, value)


def attributes(module: nn.Module) -> Iterator[tuple[trees.Path, Any]]:
    """Yield the tensors that a module keeps outside its parameters and buffers, inside containers and objects too."""
    fields = vars(module)
    for name in sorted(fields.keys() - MODULE_FIELDS):
        if type(fields[name]) not in trees.SCALARS and name not in foreign_hooks.derived_weights(module):
            yield from weights_below(fields[name], (name,))


def weights_below(node: Any, route: trees.Path) -> Iterator[tuple[trees.Path, Any]]:
    return ((path, found) for path, found in trees.walk(node, route, holds_state) if formats.is_weight(found))


def holds_state(route: trees.Path, node: Any) -> bool:
    """Whether to look inside an attribute of a module. One that holds a module leads to the whole model."""
    return len(route) < ATTRIBUTE_DEPTH and not (formats.is_weight(node) or trees.holds_a_module(node))


def is_on_a_card(model: nn.Module) -> bool:
    first = next(model.parameters(), None)
    return first is not None and not (first.is_cpu or first.is_meta)


def is_in_ram(value: Any) -> bool:
    return formats.is_plain(value) and value.is_cpu


class TensorIndex:
    """One reading of a model: its modules by path, and the slots, weights and regions of their tensors.

    A slot is a place in a module, a weight is the object in it, and a region is memory that weights use. Tied layers
    are two slots of one weight; a quantized weight has several regions; views are several weights of one region.
    """

    def __init__(self, model: nn.Module, left_alone: Callable[[Any], bool] | None = None) -> None:
        """Read a model. ``left_alone`` picks attributes not to place: by default, what ``to(card)`` left in RAM."""
        self._left_alone = left_alone or (is_in_ram if is_on_a_card(model) else lambda attribute: False)
        self.modules: dict[str, nn.Module] = {}
        self.slots: dict[str, list[Slot]] = {}  # by module path
        self.regions: list[Region] = []
        self.quantized: set[str] = set()
        self.parked: set[nn.Module] = set()  # adapters that wait in RAM. Their weights are in no unit.
        self._children: dict[str, list[str]] = {}
        self._weights: dict[int, Weight] = {}
        self._by_memory: dict[object, dict[str | None, Region]] = {}
        self._visit("", model, (), None)
        del self._by_memory
        self._join_views()

    def __del__(self) -> None:
        """Break the cycles of regions, weights and slots, which would hold old memory until the next collection."""
        for weight in self._weights.values():
            weight.regions = []
            weight.slots = []
        self.slots = {}
        self.regions = []
        self._weights = {}

    @property
    def weights(self) -> list[Weight]:
        return list(self._weights.values())

    def parked_regions(self) -> set[Region]:
        return {region for region in self.regions if region.weights[0].slots[0].module in self.parked}

    def let_go_of_state(self, copied: Collection[int]) -> None:
        """Stop holding the attributes that are in place for good, so that the model can free them."""
        for weight in self._weights.values():
            slot = weight.slots[0]
            region = weight.regions[0]
            is_alone = len(region.weights) == 1 and _is_one_tensor(weight) and region.key not in copied
            if is_alone and weight.is_attribute and slot.path not in self.quantized:
                weight.value = region.tensor = torch.empty_like(region.tensor, device="meta")

    def bytes_by_device(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for region in self.regions:
            held[str(region.tensor.device)] += region.tensor.nbytes
        return held

    def needs(self) -> frozenset[str]:
        """Return the features of a card that its weights call for."""
        return frozenset().union(*(_needs(self.slots[path]) for path in self.quantized))

    def usual_dtype(self) -> torch.dtype:
        """Return the dtype that the model most likely computes in."""
        dtypes = Counter(weight.value.dtype for weight in self.weights if isinstance(weight.value, Tensor))
        wide = (dtype for dtype, _ in dtypes.most_common() if dtype.is_floating_point and dtype.itemsize > 1)
        return next(wide, torch.float16)

    def slots_by_route(self) -> dict[trees.Path, Slot]:
        """Return the slots by the path of their module, and their route in it."""
        return {(slot.owner, *slot.route): slot for slots in self.slots.values() for slot in slots}

    def _visit(self, path: str, module: nn.Module, above: tuple[int, ...], unit: str | None) -> None:
        if len(self.modules) >= MAX_MODULES or len(above) > MAX_NESTING:
            raise HookParallelError(
                f"The model has over {MAX_MODULES} modules, or nests them over {MAX_NESTING} deep. Place a part of it."
            )
        if isinstance(module, torch.jit.ScriptModule):
            raise HookParallelError(
                f"{display_name(path)} is TorchScript, which takes no hooks. Place the eager module."
            )
        self.modules[path] = module
        self._children[path] = []
        self.parked.update(foreign_hooks.parked_adapters(self.modules[""], foreign_hooks.inactive_adapters(module)))
        if unit is None and traits.wraps_a_layer(module):
            unit = path
        home = path if unit is None else unit
        found = [("parameter", ("_parameters", name), t) for name, t in module._parameters.items() if t is not None]
        found += [("buffer", ("_buffers", name), t) for name, t in module._buffers.items() if t is not None]  # type: ignore[misc]
        found += [("attribute", route, value) for route, value in attributes(module) if self._is_placed(value)]
        if found:
            slots = [
                Slot(home, path, module, route, kind, self._weight(home, value, kind)) for kind, route, value in found
            ]
            for slot in slots:
                slot.weight.slots.append(slot)
            if module not in self.parked:
                self.slots.setdefault(home, []).extend(slots)
                self._classify(home, slots)
        above = (*above, id(module))
        for name, child in module._modules.items():
            if child is not None and id(child) not in above:
                self._children[path].append(below := f"{path}.{name}" if path else name)
                self._visit(below, child, above, unit)

    def _is_placed(self, attribute: Any) -> bool:
        return not (self._left_alone(attribute) or torch_compat.is_sharded(attribute))

    def _weight(self, path: str, value: Any, kind: str) -> Weight:
        if id(value) in self._weights:
            return self._weights[id(value)]
        if nn.parameter.is_lazy(value):
            raise HookParallelError(
                f"{display_name(path)} has an uninitialized weight. Run the model once before placing it."
            )
        weight = self._weights[id(value)] = Weight(value, [])
        for inner_tensor in formats.inner_tensors(value):
            if inner_tensor.layout is not torch.strided or inner_tensor.is_quantized or inner_tensor.is_nested:
                raise HookParallelError(
                    f"{display_name(path)} holds a sparse, nested or torch.qint tensor, which cannot be placed. "
                    "Make it dense, or wrap it in a class described with hp.register_format."
                )
            tensor = formats.bare(inner_tensor)
            # A lookup table that the scales of all layers share must not tie those layers to each other.
            scope = None if inner_tensor is value and kind != "attribute" else path
            address = tensor.data_ptr()
            memory = (
                (tensor.device, address, tensor.shape, tensor.stride(), tensor.dtype) if address else id(inner_tensor)
            )
            by_scope = self._by_memory.setdefault(memory, {})
            region = by_scope.get(path) or by_scope.get(scope)
            if region is None:
                self.regions.append(region := Region(len(self.regions), tensor))
            by_scope[path] = by_scope[scope] = region
            region.weights.append(weight)
            weight.regions.append(region)
        return weight

    def _join_views(self) -> None:
        """Give the plain tensors that overlap one region, so that they go on sharing their memory wherever it is."""
        plain = [
            region for region in self.regions if region.tensor.numel() and all(map(_is_one_tensor, region.weights))
        ]
        for indexes in aliases.overlapping([region.tensor for region in plain]):
            group = [plain[index] for index in indexes]
            joined = Region(0, aliases.covering([region.tensor for region in group]))
            for region in group:
                for weight in region.weights:
                    weight.regions = [joined]
                    weight.window = aliases.window_of(region.tensor, joined.tensor)
                joined.weights += region.weights
            joined.weights.sort(key=lambda weight: (weight.window is not None, weight.is_attribute))
        self.regions = list(dict.fromkeys(region for weight in self._weights.values() for region in weight.regions))
        for key, region in enumerate(self.regions):
            region.key = key
            if len(region.weights) > 1 and all(map(_is_one_tensor, region.weights)):
                self._follow_owner(region)

    def _follow_owner(self, region: Region) -> None:
        """Put into a layer's unit the views of its weight that the layer, or a module above it, keeps."""
        slots = [slot for weight in region.weights for slot in weight.slots]
        owner = next((slot for slot in slots if slot.kind != "attribute"), None)
        if owner is None:
            return
        for slot in slots:
            if slot.weight is owner.weight or slot.kind == "parameter":
                continue
            slot.weight.is_alias = True
            if slot.path in ancestors(owner.path) and not isinstance(slot.holder(), tuple):
                self.slots[slot.path].remove(slot)
                self.slots[owner.path].append(slot)
                if not self.slots[slot.path]:
                    del self.slots[slot.path]
                slot.path = owner.path
                slot.streams = owner.streams

    def _classify(self, path: str, slots: list[Slot]) -> None:
        """Decide whether a unit is quantized, and which of its slots stream.

        Buffers and attributes are state, which stays where it is used, unless they are a layer's weights.
        """
        scales = [slot for slot in slots if traits.names_a_scale(slot.name)]
        for slot in slots:
            if _is_payload(slot, scales):
                self.quantized.add(path)
        for slot in slots:
            if slot.kind != "parameter":
                in_tuple = isinstance(slot.holder(), tuple)
                is_matrix = slot.is_saved and slot.weight.regions[0].tensor.dim() > 1
                slot.streams = not in_tuple and (path in self.quantized or is_matrix)

    def spec(self, on_disk: Callable[[Region], bool], converted: Collection[Region] = ()) -> ModelSpec:
        """Describe the model as plain data, for the planner."""
        first_paths: dict[int, str] = {}
        later_paths = {}
        for path, module in self.modules.items():
            if (first := first_paths.setdefault(id(module), path)) != path:
                later_paths[path] = first
        shapes = [weight.value.shape for weight in self._weights.values() if isinstance(weight.value, Tensor)]
        floats = [region.tensor.element_size() for region in self.regions if region.tensor.is_floating_point()]
        attention = {path: m for path, m in self.modules.items() if traits.is_attention(path, m)}
        spec = ModelSpec(
            self._children,
            {path: self._unit(path, slots, on_disk) for path, slots in self.slots.items()},
            [],
            frozenset(path for path, module in self.modules.items() if path and traits.is_container(module)),
            later_paths,
            frozenset(above for path in attention for above in ancestors(path)),
            tuple(f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(self.modules[""]).__mro__),
            statistics.median_low([min(shape[0], shape[1]) for shape in shapes if len(shape) > 1] or [1]),
            max(2, statistics.median_low(floats or [2])),
            max(map(traits.count_heads, attention.values()), default=0) or None,
        )
        converted_bytes: Counter[str] = Counter()
        for region in converted:
            converted_bytes.update(
                {slot.path: region.tensor.nbytes for slot in region.weights[0].slots if slot.streams}
            )
        for path, nbytes in converted_bytes.items():
            # A scale or a bias alone rests in RAM, and its weight may still rest on disk.
            spec.units[path].converted = 4 * nbytes > spec.units[path].streamed_bytes
        if traits.tells_its_device(self.modules[""]):
            leading = next(self.modules[""].parameters(), None)
            slots = [] if leading is None else self._weights[id(leading)].slots
            spec.anchor = slots[0].path if slots else None
            spec.table = (
                tuple(slot.path for slot in slots) if slots and isinstance(slots[0].module, nn.Embedding) else ()
            )
        for path, module in attention.items():
            for names in traits.fused_together(module):
                bundle = tuple(below for name in names if (below := f"{path}.{name}".lstrip(".")) in spec.units)
                spec.bundles.update(dict.fromkeys(bundle, bundle))
        spec.cache_per_token = traits.cache_values_per_token(self.modules[""]) * spec.itemsize
        spec.experts = tuple(path for path in spec.units if traits.count_experts(self.modules[path]))
        if spec.experts:
            spec.experts_used = traits.part_of_experts_used(self.modules[spec.experts[0]])
        spec.blocks = traits.find_blocks(spec, self.modules)
        return spec

    def _unit(self, path: str, slots: list[Slot], on_disk: Callable[[Region], bool]) -> Unit:
        parts: dict[int, TensorSpec] = {}
        tied = False
        for slot in slots:
            for region in slot.weight.regions:
                streams = slot.streams
                if len(region.weights) > 1 or len(slot.weight.slots) > 1:
                    users = [other for weight in region.weights for other in weight.slots]
                    streams = all(other.streams for other in users if other.path == path)
                    tied |= streams and any(other.path != path and other.module is not slot.module for other in users)
                parts[region.key] = TensorSpec(region.key, region.tensor.nbytes, streams, on_disk(region))
        return Unit(path, tuple(parts.values()), tuple([s.name for s in slots if s.owner == path]), tied, _needs(slots))


def _is_one_tensor(weight: Weight) -> bool:
    return len(weight.regions) == 1 and formats.is_plain(weight.value)


def _is_payload(slot: Slot, scales: list[Slot]) -> bool:
    """Whether a slot holds a quantized weight, judged by its class or by the scales beside it."""
    if len(slot.weight.regions) != 1 or not formats.is_plain(slot.weight.value):
        return True
    if not scales or scales == [slot]:
        return False
    tensor = slot.weight.regions[0].tensor
    packed = tensor.dim() > 1 and (
        tensor.element_size() == 1 or not (tensor.is_floating_point() or tensor.is_complex())
    )
    return slot.name == "weight" or (packed and slot.kind != "attribute")


def is_fp8(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.is_floating_point()


def is_plain_fp8(slots: list[Slot]) -> bool:
    """Whether a layer has fp8 weights and no scales."""
    return all(formats.is_plain(slot.weight.value) and not traits.names_a_scale(slot.name) for slot in slots) and any(
        is_fp8(slot.weight.value) for slot in slots
    )


def _needs(slots: list[Slot]) -> frozenset[str]:
    packed = [slot.weight.value for slot in slots if isinstance(slot.weight.value, PackedWeight)]
    tensors = [] if packed else [region.tensor for slot in slots for region in slot.weight.regions]
    needs = {"bf16" for slot in slots if getattr(slot.weight.value, "dtype", None) is torch.bfloat16}
    needs |= {f"packed {weight.format.units}" for weight in packed if weight.format.units}  # of use, but not needed
    if any(map(is_fp8, tensors)):
        payload = max(tensors, key=lambda tensor: tensor.nbytes)
        if payload.dtype in (torch.uint8, torch.float4_e2m1fn_x2):  # pairs of fp4, with fp8 block scales
            needs.add("fp4")
        elif is_fp8(payload):
            needs.add("plain fp8" if is_plain_fp8(slots) else "fp8")
    return frozenset(needs)
