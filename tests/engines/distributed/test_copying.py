"""Code of a script or notebook reaches a worker, whatever it has put off until later."""

import pytest

from fedpoint.engines.distributed import copying

LAZY_IMPORTS = """
lazy from math import sqrt
lazy import not_installed

def lr(round):
    return 1 / sqrt(round) if round else not_installed.START
"""

DEFERRED_ANNOTATIONS = """
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numbers import Real

type Rate = float

@dataclass
class Schedule:
    start: Rate
    then: Schedule | None = None

    def __call__(self, round: int) -> Real:
        return self.start / round

lr = Schedule(2)
"""


def copied(value):
    (payload := copying.pack(value)).seek(0)
    return copying.unpack(payload)


@pytest.mark.parametrize("source", [LAZY_IMPORTS, DEFERRED_ANNOTATIONS], ids=["imports", "annotations"])
def test_a_schedule_is_copied_before_its_first_call(source):
    exec(source, script := {"__name__": "__main__"})
    assert copied(script["lr"])(4) == 0.5


def test_the_original_keeps_its_annotations():
    exec("def lr(round: Later): return 1", script := {"__name__": "__main__"})
    copied(script["lr"])
    script["Later"] = int
    assert script["lr"].__annotations__ == {"round": int}
