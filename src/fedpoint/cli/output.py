"""What commands print. Users' text goes through here, so it never acts as markup or a terminal escape."""

import json
import math
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any, TextIO

import typer

AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")
]

INTERRUPTED = 130


def printable(text: object) -> str:
    """`text` with line breaks and control characters spelled out."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def say(*lines: object) -> None:
    _write(lines, sys.stdout)


def note(*lines: object) -> None:
    """Like `say`, on standard error."""
    _write(lines, sys.stderr)


def answer(as_json: bool, fields: Mapping[str, Any], lines: Iterable[object]) -> None:
    """A command's outcome: `fields` for programs, with null for NaN and infinities, or `lines` for people."""
    if as_json:
        print(json.dumps(_plain(fields), allow_nan=False))
    else:
        say(*lines)


@contextmanager
def working() -> Iterator[None]:
    """Keep standard output for the answer: what a user's model or a library prints goes to standard error."""
    with redirect_stdout(sys.stderr):
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """After Ctrl-C, an error is a KeyboardInterrupt: DuckDB and half-done imports raise their own instead."""
    handler, pressed = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def remember(number: int, frame: Any) -> None:
        pressed.append(number)
        handler(number, frame)

    signal.signal(signal.SIGINT, remember)
    try:
        yield
    except Exception:
        if pressed:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, handler)


def typed_command(context: typer.Context) -> list[str]:
    """The words of the running command, starting with "fedpoint"."""
    return list(context.obj or ["fedpoint"])


def repeating(command: list[str]) -> list[str]:
    """The command without --out, which would continue the run, not repeat it."""
    return [
        word
        for before, word in zip(["", *command], command, strict=False)
        if "--out" not in (before, word.partition("=")[0]) and word != "--json"
    ]


def _write(lines: Iterable[object], stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)
