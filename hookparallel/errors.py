"""The errors that the library raises on purpose."""

import reprlib


class HookParallelError(RuntimeError):
    """Something cannot be done. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DoesNotFit(HookParallelError):
    """A plan needs more memory than a budget or a device has."""


_quoting = reprlib.Repr()

_quoting.maxstring = _quoting.maxother = 200


def printable(text: object) -> str:
    """Control characters in a user's text must not reach a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(value: object) -> str:
    """A user's value for a message: short, and with control characters escaped."""
    return _quoting.repr(value)


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


class Stopped(Exception):
    """A rank was told to stop, because the call has failed elsewhere. No user sees this."""
