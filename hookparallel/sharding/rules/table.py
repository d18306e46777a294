"""The table of rules, by the name of the operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..ops import Op
from ..steps import Rule

Seeding = Literal["layer", "product", "rows", "picture", "lookup", "hidden"]


class RuleEntry(NamedTuple):
    """A rule, and when its operator starts a split.

    ``seeding`` says when the plain argument at ``position`` starts to be split, but for its last ``core`` axes.

    layer:    always
    product:  if it is an activation, since weights are multiplied too, as when a LoRA is merged
    rows:     in a split of the batch, and as for a picture
    picture:  in a call that is cut into bands, if it is large
    lookup:   if it is an index as long as something that is split
    hidden:   if it is an activation with the shape of the hidden states
    """

    rule: Rule
    seeding: Seeding | None = None
    position: int = 0
    core: int = 1

    @property
    def broadcasts(self) -> bool:
        return self.rule is RULES[POINTWISE].rule


RULES: dict[str, RuleEntry] = {}
POINTWISE = "any pointwise operator"


def rule_for(names: str, seeding: Seeding | None = None, position: int = 0, core: int = 1) -> Callable[[Rule], Rule]:
    """Register a rule for the operators in ``names``, with ", " between them. ``RuleEntry`` explains the rest."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(", "), RuleEntry(rule, seeding, position, core)))
        return rule

    return register


def entry_for(op: Op) -> RuleEntry | None:
    if op.is_random or op.outs or not op.returns_tensors:
        return None
    return RULES.get(op.name) or (RULES[POINTWISE] if op.is_pointwise else None)
