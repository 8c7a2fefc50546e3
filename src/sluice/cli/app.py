"""The `sluice` command: finds the subcommand, shows its progress, and turns errors into exit codes."""

import difflib
import functools
import gc
import importlib
import importlib.metadata
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperGroup

from sluice.cli import output
from sluice.cli.bars import Bars
from sluice.cli.options import JsonOption
from sluice.errors import SluiceError
from sluice.progress import displayed_by

# Heading in `--help` -> command -> the module of `sluice.cli` that holds a function of that name.
SECTIONS = {
    "Screen": {"demo": "demo", "init": "init", "run": "run", "scan": "scan", "serve": "serve"},
    "Review": {
        "report": "report",
        "trace": "use",
        "release": "overrule",
        "retract": "overrule",
        "trust": "overrule",
    },
    "Versions": dict.fromkeys(("status", "log", "verify", "rollback", "gc"), "versions"),
    "Use": {"export": "use", "predict": "predict"},
    "Measure": {"attack": "attack", "bench": "bench"},
}
COMMANDS = {name: (section, module) for section, names in SECTIONS.items() for name, module in names.items()}


def _guarded(command: Callable[..., None], *, traceback: bool) -> Callable[..., None]:
    """Wrap a command so that it shows progress, keeps `--json` clean, and fails in a line or two."""
    json_flags = [
        name for name, hint in get_type_hints(command, include_extras=True).items() if hint == JsonOption
    ]

    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        json = any(arguments[name] for name in json_flags)
        try:
            with output.reserved_stdout(json), displayed_by(Bars(output.console(stderr=True))):
                command(**arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:
            if traceback:
                raise
            if isinstance(error, SluiceError):
                message, code = str(error), error.exit_code
            else:
                cause = next(iter(str(error).strip().splitlines()), "")
                hint = f"For the details, run it again as `sluice --traceback {command.__name__} ...`."
                message, code = f"{type(error).__name__}: {cause}\n{hint}", 1
            output.fail(message, json)
            raise typer.Exit(code) from error

    return guarded


class _Commands(TyperGroup):
    """Imports a command's module only when that command is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            close = difflib.get_close_matches(cmd_name, COMMANDS, n=1)
            ctx.fail(f"No such command {cmd_name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        section, module = COMMANDS[cmd_name]
        function = getattr(importlib.import_module(f"sluice.cli.{module}"), cmd_name)
        single = typer.Typer(add_completion=False, rich_markup_mode="markdown")
        single.command(cmd_name, rich_help_panel=section)(
            _guarded(function, traceback=bool(ctx.params.get("traceback")))
        )
        return typer.main.get_command(single)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"sluice {importlib.metadata.version('sluice-gate')}")
        raise typer.Exit


@app.callback()
def sluice(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
    traceback: Annotated[bool, typer.Option("--traceback", help="Show a failure's traceback.")] = False,
) -> None:
    """A gate against data poisoning for labelled images. Start with `sluice demo`.

    Exit status: 0 done, 3 blocked by the gate, 2 bad input or usage, 1 a failure.
    """


def main() -> None:
    # Importing torch and Prefect makes millions of objects that live to the end; searching them costs seconds.
    gc.set_threshold(100_000)
    try:
        app(prog_name="sluice")
    finally:
        gc.freeze()
