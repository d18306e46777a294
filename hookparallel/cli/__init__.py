"""The command line. Exit codes: 0 for success, 1 if a check failed or a log holds problems, 2 for bad input."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ..errors import HookParallelError
from . import diagnosis, doctor, plan, self_tests
from .result import Result

app = typer.Typer(
    help="Run a torch model across the devices that you have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def _run(command: Callable[[], Result], as_json: bool) -> None:
    try:
        result = command()
    except HookParallelError as error:
        typer.echo(json.dumps({"error": str(error)}) if as_json else f"Error: {error}", err=not as_json)
        raise typer.Exit(2) from None
    typer.echo(json.dumps(result.data, indent=1) if as_json else result.text)
    raise typer.Exit(0 if result.ok else 1)


@app.command("demo")
def _demo(
    timeline: Annotated[Path | None, typer.Option(help="Write one step's timeline here, for Perfetto.")] = None,
    as_json: _Json = False,
) -> None:
    """Place a built-in model on this machine, and check its output against the unplaced one."""
    _run(lambda: self_tests.demo(timeline), as_json)


@app.command("doctor")
def _doctor(
    benchmark: Annotated[bool, typer.Option("--benchmark", help="Also compare predicted and measured steps.")] = False,
    as_json: _Json = False,
) -> None:
    """Measure the devices and links, and test each mode on them. Attach the output to a bug report."""
    _run(lambda: doctor.run(benchmark), as_json)


@app.command("plan")
def _plan(
    checkpoint: Annotated[Path, typer.Argument(help="A model's file, index or folder, or a pipeline's folder.")],
    placement: Annotated[str, typer.Option(help="'auto', an allocation string or a placement file.")] = "auto",
    machine: Annotated[Path | None, typer.Option(help="A JSON file that describes another machine.")] = None,
    batch: Annotated[int | None, typer.Option(help="Rows in a call: 2 for a cond/uncond pair.")] = None,
    tokens: Annotated[int | None, typer.Option(help="Tokens in one sample.")] = None,
    prefix: Annotated[str | None, typer.Option(help="Plan only the keys under this prefix.")] = None,
    dtype: Annotated[str, typer.Option(help="Plan for weights cast to this, like bfloat16.")] = "auto",
    variant: Annotated[str | None, typer.Option(help="Which of a folder's checkpoints, like fp16.")] = None,
    rename: Annotated[list[str] | None, typer.Option(help="OLD=NEW, for a part of the keys. Repeatable.")] = None,
    quantize: Annotated[str | None, typer.Option(help="Plan for weights quantized to int8 or fp8.")] = None,
    model_class: Annotated[str | None, typer.Option("--class", help="In place of the class in config.json.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the placement here.")] = None,
    as_json: _Json = False,
) -> None:
    """Show where a checkpoint's weights would go, and the predicted step time."""

    def command() -> Result:
        built = plan.models_in(
            plan.request_for(checkpoint, dtype, variant, rename or [], quantize), prefix, model_class
        )
        return plan.run(checkpoint, built, placement, machine, batch, tokens, save)

    _run(command, as_json)


@app.command("report")
def _report(
    log: Annotated[Path, typer.Argument(help="An event log, written by log= or HOOKPARALLEL_LOG.")],
    as_json: _Json = False,
) -> None:
    """Explain a saved event log in plain words."""
    _run(lambda: diagnosis.run(log), as_json)


def main() -> None:
    # A redirected stream on Windows has a legacy encoding, which module names need not fit.
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    app(prog_name="hookparallel")
