"""`python -m benchmarks [SUITE] [OPTIONS]`. A suite is a module here with a `main(arguments)`."""

import sys
from importlib import import_module
from importlib.util import find_spec


def main(arguments: list[str]) -> int | None:
    named = arguments and arguments[0].isidentifier() and find_spec(f"benchmarks.{arguments[0]}")
    if named and hasattr(suite := import_module(named.name), "main"):
        return suite.main(arguments[1:])
    return import_module("benchmarks.standard").main(arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
