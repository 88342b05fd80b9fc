"""Each contender is a module with `run(job, rounds) -> Outcome`. It may change `job.model`."""

from typing import NamedTuple


class Contender(NamedTuple):
    module: str
    precision: str | None = None
    package: str = "torch"


CONTENDERS = {
    "fedpoint": Contender(f"{__name__}.simulator"),
    "fedpoint-bf16": Contender(f"{__name__}.simulator", "bf16"),
    "plain": Contender(f"{__name__}.plain_loop"),
    "plain-bf16": Contender(f"{__name__}.plain_loop", "bf16"),
    "numpy": Contender(f"{__name__}.numpy_loop"),
    "pfl": Contender(f"{__name__}.with_pfl", package="pfl"),
    "fedjax": Contender(f"{__name__}.with_fedjax", package="fedjax"),
    "tvopt": Contender(f"{__name__}.with_tvopt", package="tvopt"),
}
