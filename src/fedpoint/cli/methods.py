"""From --method and the step options to a method."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import fedpoint as fp
from fedpoint.cli.options import StepOptions, flag, given
from fedpoint.errors import InputError

_TITLES = "SAVIC FedAvg FedProx Scaffold FedVARP FedAdam FedAdagrad FedYogi DiLoCo FedGD Auto LBFGS"
METHODS = {title.lower(): title for title in _TITLES.split()}
"""The name in `fedpoint` of each method."""

EXACT = ("fedgd", "auto", "lbfgs")
"""These use exact gradients, so on a convex model they run until the certificate is small."""


def method_name(text: str) -> str:
    """The key of `METHODS` that `text` spells, as "L-BFGS" does "lbfgs"."""
    name = text.lower().replace("-", "").replace("_", "")
    if name not in METHODS:
        near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, METHODS, 1))
        raise InputError(f"--method must be one of {', '.join(METHODS)}, not {text!r}.{near}")
    return name


def build_method(
    text: str, steps: StepOptions | None = None, suggested: Mapping[str, int] | None = None
) -> Any:
    """`suggested` replaces a local method's own defaults, and `steps` replace both."""
    title, settings = METHODS[method_name(text)], given(steps or StepOptions())
    recipe = getattr(fp, title)
    for setting in settings:
        if setting not in inspect.signature(recipe).parameters:
            raise InputError(f"{title} has no {flag(setting)}. Leave it out, or choose another --method.")
    defaults = {} if method_name(text) in EXACT else dict(suggested or {})
    return recipe(**defaults | settings)
