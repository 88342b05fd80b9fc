"""The command line: a file per command.

Command files import PyTorch, pandas and the like lazily, so that `--help` answers at once.
"""

import gc
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fedpoint.cli import compare, deploy, output, plan, predict, report, reproduce, train
from fedpoint.errors import InputError, NoGuarantee
from fedpoint.version import __version__

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Train one model on data that stays spread over many clients."""
    if version or context.invoked_subcommand is None:
        print(f"fedpoint {__version__}" if version else context.get_help())
        raise typer.Exit


app.command()(train.train)
app.command()(compare.compare)
app.command()(plan.plan)
app.command()(predict.predict)
app.command()(report.report)
app.add_typer(deploy.app, name="deploy")
app.add_typer(reproduce.app, name="reproduce")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A mistake is one line on standard error."""
    if arguments is not None:
        return _run(list(arguments))
    # The process is the command's own. Searching all the libraries' objects for cycles, again and again while
    # they load and once more at the exit, would take a third of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    status = _run(sys.argv[1:])
    if "triton" not in sys.modules:  # Tracing loads it, and it would report its frozen objects as leaks.
        gc.freeze()
    return status


def _run(words: list[str]) -> int:
    try:
        with warnings.catch_warnings(), output.interruptible():
            warnings.showwarning = _show_warning
            status = app(words, prog_name="fedpoint", standalone_mode=False, obj=["fedpoint", *words])
    except KeyboardInterrupt:
        return output.INTERRUPTED
    except (InputError, NoGuarantee) as error:
        return _fail(str(error))
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", str(error), re.I):
            return _fail("Out of memory. Use less data, fewer trials or a smaller --batch-size.")
        # Usage errors are Click's classes or, in later versions of Typer, private copies of them.
        if hasattr(error, "format_message"):
            return _fail(error.format_message(), status=2)
        raise
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int = 1) -> int:
    output.note("Error: " + " ".join(line.strip() for line in message.splitlines()))
    return status


def _show_warning(message: Warning | str, *details: Any, **named_details: Any) -> None:
    output.note(f"Warning: {message}")
