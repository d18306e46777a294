"""What replicas must be told: which arguments carry rows or tokens, and where self-attention is.

The tables vouch for stock classes, so that those can be split with their blocks compiled.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ..errors import HookParallelError, quoted
from .model_spec import ModelSpec

_GROUP_SECONDS = 7e-4  # a smaller part would cost the host more than it hides


@dataclass(frozen=True)
class TokenBlocks:
    """One list of blocks in a ``TokenPlan``. Arguments are named as in the block's ``forward``.

    Attributes:
        path: The list's path in the model.
        attention: The self-attention module inside a block, or ``""`` if the block has no other attention.
        tokens: The arguments shaped (batch, tokens, ...), in the order in which attention joins them.
        outputs: The same names in the order returned, if that differs.
        tables: Rotary tables and the like, each with its token axis.
        modulation: The arguments that are per token when they have this many axes.
        refused: The arguments that cannot be split unless they are None.
        projections: The query and value layers of the last tokens, so that values can be sent early.
    """

    path: str
    attention: str
    tokens: tuple[str, ...]
    outputs: tuple[str, ...] = ()
    tables: Mapping[str, int] = field(default_factory=dict, hash=False)
    modulation: Mapping[str, int] = field(default_factory=dict, hash=False)
    refused: tuple[str, ...] = ()
    projections: tuple[str, str] | None = None


@dataclass(frozen=True)
class TokenPlan:
    """Where a model's tokens and self-attention are, for ``SequenceParallel``.

    Attributes:
        blocks: Each list of blocks whose tokens are split.
        kernel: ``"sdpa"`` exchanges around ``scaled_dot_product_attention``. ``"caller"`` means that the model routes
            attention to the exchange itself, as ComfyUI's override does.
    """

    blocks: tuple[TokenBlocks, ...]
    kernel: Literal["sdpa", "caller"] = "sdpa"

    def check(self, spec: ModelSpec) -> None:
        if not any(spec.children.get(run.path) for run in self.blocks):
            raise HookParallelError("The token plan names no blocks of this model. Pass a plan that fits it.")
        for run in self.blocks:
            if run.path not in spec.children:
                raise HookParallelError(f"The token plan names {quoted(run.path)}, which the model lacks. Correct it.")
            for block in spec.children[run.path]:
                if f"{block}.{run.attention}".rstrip(".") not in spec.children:
                    raise HookParallelError(
                        f"{block} has no attention module {quoted(run.attention)}. Correct the plan."
                    )


_JOINT = ("encoder_hidden_states", "hidden_states")
_QV = ("to_q", "to_v")
_FLUX = TokenBlocks("transformer_blocks", "attn", _JOINT, tables={"image_rotary_emb": 0}, projections=_QV)
_FLUX_SINGLE = replace(_FLUX, path="single_transformer_blocks")
_QWEN_TABLES = {"image_rotary_emb": 0, "encoder_hidden_states_mask": 1, "modulate_index": 1}
_Z_IMAGE = TokenBlocks("layers", "attention", ("x",), tables={"freqs_cis": 1, "noise_mask": 1}, projections=_QV)


def _in_comfy(*blocks: TokenBlocks) -> TokenPlan:
    return TokenPlan(blocks, kernel="caller")


# Keyed by package and class, since neither library is imported here.
_PLANS = {
    "diffusers.FluxTransformer2DModel": TokenPlan((_FLUX, _FLUX_SINGLE)),
    "diffusers.Flux2Transformer2DModel": TokenPlan((_FLUX, replace(_FLUX_SINGLE, projections=None))),
    "diffusers.WanTransformer3DModel": TokenPlan(
        (TokenBlocks("blocks", "attn1", _JOINT[1:], tables={"rotary_emb": 1}, modulation={"temb": 4}, projections=_QV),)
    ),
    "diffusers.QwenImageTransformer2DModel": TokenPlan((replace(_FLUX, tables=_QWEN_TABLES),)),
    "diffusers.ZImageTransformer2DModel": TokenPlan((replace(_Z_IMAGE, path="noise_refiner"), _Z_IMAGE)),
    "comfy.Flux": _in_comfy(  # Flux2 too
        TokenBlocks("double_blocks", "", ("txt", "img"), ("img", "txt"), {"pe": 2}, refused=("modulation_dims_img",)),
        TokenBlocks("single_blocks", "", ("x",), tables={"pe": 2}, refused=("modulation_dims",)),
    ),
    "comfy.WanModel": _in_comfy(TokenBlocks("blocks", "self_attn", ("x",), tables={"freqs": 1}, modulation={"e": 4})),
    "comfy.QwenImageTransformer2DModel": _in_comfy(
        TokenBlocks(
            "transformer_blocks",
            "attn",
            _JOINT,
            tables={"image_rotary_emb": 2, "encoder_hidden_states_mask": -1},
            refused=("timestep_zero_index",),
        )
    ),
    "comfy.NextDiT": _in_comfy(  # Z-Image
        TokenBlocks("layers", "attention", ("x",), tables={"freqs_cis": 1}, refused=("timestep_zero_index",))
    ),
}

_PROMPTED = ("hidden_states", "encoder_hidden_states", "timestep")
_PER_ROW = {
    "diffusers.FluxTransformer2DModel": (
        *_PROMPTED,
        *("pooled_projections", "guidance", "controlnet_block_samples", "controlnet_single_block_samples"),
    ),
    "diffusers.WanTransformer3DModel": (*_PROMPTED, "encoder_hidden_states_image"),
    "diffusers.UNet2DConditionModel": (
        *("sample", "timestep", "encoder_hidden_states", "class_labels", "timestep_cond", "attention_mask"),
        *("added_cond_kwargs", "down_block_additional_residuals", "mid_block_additional_residual"),
        *("down_intrablock_additional_residuals", "encoder_attention_mask"),
    ),
}


def head_groups(seconds: float, heads: int) -> int:
    """Choose in how many parts to send keys and values that take the link so long. Attention begins after one."""
    return max(1, min(heads, 4, round(seconds / _GROUP_SECONDS)))


def find(classes: Sequence[str]) -> TokenPlan | None:
    return next((_PLANS[name] for name in classes if name in _PLANS), None)


def find_per_row(classes: Sequence[str]) -> tuple[str, ...] | None:
    return next((_PER_ROW[name] for name in classes if name in _PER_ROW), None)
