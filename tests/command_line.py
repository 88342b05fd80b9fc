"""Runs the command line in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from fedpoint.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*words):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(word) for word in words])
    return Outcome(status, out.getvalue(), err.getvalue())


def run_json(*words):
    """The object that a successful command prints with --json."""
    outcome = run(*words, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out, parse_constant=_refuse_constant)


def refusal(*words):
    """The one line that a mistaken command prints."""
    outcome = run(*words)
    assert outcome.status != 0
    assert outcome.out == ""
    (line,) = outcome.err.splitlines()
    return line


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")
