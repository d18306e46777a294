"""The errors that the library raises on purpose, and the remedies that a host may word otherwise."""

import reprlib
from collections.abc import Mapping

# These name Python's arguments. ComfyUI's nodes have a table of their own, with the same keys.
REMEDIES: Mapping[str, str] = {
    "raise_budget": "Raise that budget.",
    "add_store": "Raise it, or add a budget for a donor GPU, 'cpu' or 'disk' to stream from.",
    "add_memory": "Raise a budget, free memory, or add 'cpu': '*', or 'disk': '*' with weights=.",
    "pass_weights": "Pass weights=.",
    "lower_share": "Give it a smaller share or budget, and the rest to another device.",
    "uninstall_others": "Give it a smaller share or budget, or uninstall other placed models.",
    "lower_or_free": "Lower that device's budget or share, or free its memory.",
    "lower_budget": "Lower its budget, or it may run out of memory or spill into shared memory.",
    "lower_or_shrink": "Lower its budget, use a smaller input, or close other programs that use the card.",
    "raise_share": "Raise the share.",
    "use_donor": "Lower an earlier budget to use it.",
    "stream_replica": "Give it a budget, to stream the overflow.",
    "split_tokens": "Use Auto or SequenceParallel for one sample.",
    "stay_compiled": "They stay compiled where replicas can be used: on a stock model of the known families with no "
    "hooks or patches, or with per_row= or plan=.",
    "pin_less": "Lower the cap with pin=, or free RAM.",
    "do_not_move": "Do not call .to() on a placed model; uninstall it first.",
    "call_again": "Call it again.",
    "correct_allocation": "Correct the string.",
    "lacks_fp8": "Place it on a newer card, or pass widen_fp8=True if its fp8 has no scales.",
    "lacks_fp4": "Place it on a newer card, or load it with dequantizing kernels.",
    "lacks_bf16": "Place it on a newer card, or load the model in float16.",
    "lacks_attention": "Place it on a newer card, or pass safe_attention=True.",
}


class HookParallelError(RuntimeError):
    """Something cannot be done. The message names the cause and the fix."""

    remedies = REMEDIES

    def __init__(self, cause: str = "", remedy: str | None = None) -> None:
        """``remedy`` is a key of ``REMEDIES``. Without one, ``cause`` names the fix too."""
        super().__init__(cause)
        self.remedy = remedy

    @property
    def cause(self) -> str:
        return str(self.args[0])

    def __str__(self) -> str:
        return printable(f"{self.cause} {self.remedies[self.remedy]}" if self.remedy else self.cause)


class DoesNotFit(HookParallelError):
    """A plan needs more memory than a budget or a device has."""


class Stopped(Exception):
    """A rank was told to stop, because the call has failed elsewhere. No user sees this."""


_quoting = reprlib.Repr()
_quoting.maxstring = _quoting.maxother = 200


def printable(text: object) -> str:
    """Escape the control characters in a user's text, which must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(value: object) -> str:
    """Quote a user's value for a message: short, and with control characters escaped."""
    return _quoting.repr(value)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"
