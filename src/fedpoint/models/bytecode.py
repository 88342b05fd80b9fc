"""The names that a function's code reads and writes."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

_LIST_WRITERS = ("append", "extend", "pop", "clear")


def _inner_code(code: CodeType) -> Iterator[CodeType]:
    return (one for one in code.co_consts if isinstance(one, CodeType))


@lru_cache(maxsize=4096)
def words(code: CodeType) -> frozenset[str]:
    """The names and strings in some code."""
    strings = (one for one in code.co_consts if isinstance(one, str))
    return frozenset(code.co_names).union(strings, *map(words, _inner_code(code)))


@lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return own.union(*map(global_names, _inner_code(code)))


@lru_cache(maxsize=4096)
def written_names(code: CodeType) -> frozenset[str]:
    """The names of what some code assigns or appends to."""
    written = set()
    latest: dict[object, str] = {}
    for step in dis.get_instructions(code):
        # In `self.log[key] = value` the store starts at the same column as `self.log` does.
        column = step.positions and (step.positions.lineno, step.positions.col_offset)
        if step.opname == "STORE_SUBSCR" or step.argval in _LIST_WRITERS:
            written.add(latest.get(column, ""))
        elif step.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
            written.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF"):
            latest[column] = step.argval
    return frozenset(written).union(*map(written_names, _inner_code(code)))


@lru_cache(maxsize=4096)
def uses(code: CodeType) -> frozenset[tuple[str, bool]]:
    """Each name or key that some code loads, and whether it then reads just one item, as in `name["key"]`."""
    steps, found = list(dis.get_instructions(code)), set()
    for place, step in enumerate(steps):
        if step.opname.startswith("LOAD_") and isinstance(step.argval, str):
            after = steps[place + 1 : place + 4]
            after = after[1:] if step.opname == "LOAD_CONST" and after[0].argrepr == "[]" else after[:2]
            by_literal = len(after) == 2 and after[0].opname == "LOAD_CONST" and after[1].argrepr == "[]"
            found.add((step.argval, by_literal))
    return frozenset(found).union(*map(uses, _inner_code(code)))
