"""An operator: a map of states `[blocks, ...]`, with what is known of its constants."""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch._C import _functorch

from fedpoint.errors import InputError, check_number

type Gains = NDArray[np.float64] | None

ROUNDING = 1e-12
"""What rounding may take from a computed norm."""
_SLOW_TO_COPY = 2**20


class Constants(NamedTuple):
    """A Lipschitz constant, and an alpha with `T = (1 - alpha) I + alpha N` for a nonexpansive N.

    Infinity stands for unknown. An alpha of 1 says only that T is nonexpansive.
    """

    lipschitz: float = math.inf
    alpha: float = math.inf

    def tightened(self) -> Constants:
        """Each constant, improved by what the other implies."""
        lipschitz = min(self.lipschitz, max(1.0, 2 * self.alpha - 1))
        return Constants(lipschitz, min(self.alpha, (1 + lipschitz) / 2) if lipschitz <= 1 else self.alpha)


class Operator:
    """A map T of one state `[blocks, ...]` to another, which `fp.iterate` runs over all trials at once.

    The constants are your promise, and guarantees rest on them. With Euclidean lengths over the whole state:

    - `lipschitz`: `|T x - T y| <= lipschitz |x - y|`.
    - `averaged`: `T = (1 - averaged) I + averaged N`, where N is 1-Lipschitz.
    - `gains`: a blocks x blocks matrix with `|T_i x - T_i y| <= sum_j gains[i, j] |x_j - y_j|`.

    `batched=True` says that `function` itself takes `[trials, blocks, ...]`.

    >>> halve = Operator(lambda x: x / 2, lipschitz=0.5)
    >>> (halve @ halve).lipschitz
    0.25
    """

    def __init__(
        self,
        function: Callable[[Tensor], Any],
        lipschitz: float | None = None,
        averaged: float | None = None,
        *,
        gains: ArrayLike | None = None,
        batched: bool = False,
    ) -> None:
        if not callable(function):
            raise InputError(f"An Operator takes a function of the state, not {type(function).__name__}.")
        if lipschitz is not None:
            check_number("lipschitz", lipschitz, least=0)
        if averaged is not None:
            check_number("averaged", averaged, above=0, below=1)
        given = Constants(*(math.inf if value is None else float(value) for value in (lipschitz, averaged)))
        matrix = None if gains is None else _checked_gains(gains)
        self._apply: Callable[[Tensor], Tensor] = _OverTrials(function, batched)
        self._derive: Callable[[], Constants] = partial(_with_gains, given, matrix)
        self._gains: Callable[[int], Gains] = lambda blocks: matrix

    @classmethod
    def derived(
        cls,
        apply: Callable[[Tensor], Tensor],
        constants: Callable[[], Constants],
        gains: Callable[[int], Gains] = lambda blocks: None,
    ) -> Operator:
        """For constructors: a batched map that leaves its argument alone, with constants found on demand."""
        operator = cls.__new__(cls)
        operator._apply, operator._derive, operator._gains = apply, constants, gains
        return operator

    @cached_property
    def constants(self) -> Constants:
        return self._derive().tightened()

    @property
    def lipschitz(self) -> float | None:
        return self.constants.lipschitz if math.isfinite(self.constants.lipschitz) else None

    @property
    def averaged(self) -> float | None:
        return self.constants.alpha if self.constants.alpha < 1 else None

    def gain_matrix(self, blocks: int) -> Gains:
        """The block gains for a state with this many blocks, or None if they are not known."""
        gains = self._gains(blocks)
        if gains is None:
            return np.array([[self.lipschitz]]) if blocks == 1 and self.lipschitz is not None else None
        if len(gains) != blocks:
            raise InputError(f"The operator has gains for {len(gains)} blocks, but the state has {blocks}.")
        return np.minimum(gains, self.constants.lipschitz)

    def batched(self, x: Tensor) -> Tensor:
        """T of each state of `x[trials, blocks, ...]`."""
        return self._apply(x)

    def __call__(self, x: Tensor | ArrayLike) -> Tensor:
        return self._apply(as_floats(x)[None])[0]

    def __matmul__(self, inner: Operator) -> Operator:
        """The composition: `(outer @ inner)(x) = outer(inner(x))`."""
        check_operators(inner)

        def constants() -> Constants:
            (first, a), (second, b) = self.constants, inner.constants
            alpha = (a + b - 2 * a * b) / (1 - a * b) if max(a, b) < 1 else math.inf
            return Constants(first * second if first and second else 0.0, alpha)

        def gains(blocks: int) -> Gains:
            first, second = self.gain_matrix(blocks), inner.gain_matrix(blocks)
            return None if first is None or second is None else first @ second

        return Operator.derived(lambda x: self.batched(inner.batched(x)), constants, gains)

    def __repr__(self) -> str:
        return f"Operator(lipschitz={self.lipschitz}, averaged={self.averaged})"


class _OverTrials:
    """A user's function over all trials: mapped if it can be, and otherwise in a loop."""

    def __init__(self, function: Callable[[Tensor], Any], batched: bool) -> None:
        self.function, self.batched, self.mappable = function, batched, True

    def __call__(self, x: Tensor) -> Tensor:
        # The function gets copies, since it may work in place. It may also write to one output again and
        # again, except under vmap, so results are copied too.
        if self.batched:
            return self._checked(x.clone()).clone()
        if x.shape[0] == 1 and math.isfinite(x.sum()):
            return torch.stack([self._checked(x[0].clone())])
        if self.mappable and len(x) > 1:
            try:
                return _mapped(self._checked, _copy_on_write(x)).detach()
            except Exception:  # NumPy, branches and the like. A real fault is raised again by the loop.
                self.mappable = False
        # Many solvers raise on NaN, so a trial that has diverged is left as it is.
        finite = x.flatten(1).isfinite().all(1).tolist()
        images = x.detach().clone(memory_format=torch.contiguous_format)
        for trial in compress(range(len(x)), finite):
            images[trial] = self._checked(x[trial].clone())
        return images

    def _checked(self, x: Tensor) -> Tensor:
        result = self.function(x)
        if isinstance(result, np.ndarray | list | tuple):
            result = as_floats(result)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(
                f"The function must return a tensor of its argument's shape {list(x.shape)}, not {found}."
            )
        alike = result.dtype == x.dtype and result.device == x.device
        return result if alike and not result.requires_grad else result.detach().to(x)


def _mapped(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`torch.vmap(function)(x)` without its walks over nested arguments, a sixth of a small step."""
    _load_mapping_rules()
    trials = x.shape[0]
    level = _functorch._vmap_increment_nesting(trials, "error")
    try:
        image = function(_functorch._add_batch_dim(x, 0, level))
        return _functorch._remove_batch_dim(image, level, trials, 0)
    finally:
        _functorch._vmap_decrement_nesting()


@cache
def _load_mapping_rules() -> None:
    """Some operations get theirs only at the first call of `torch.vmap`."""
    torch.vmap(torch.neg)(torch.zeros(1, device="cpu"))


def _copy_on_write(x: Tensor) -> Tensor:
    """A copy that takes no time unless something writes to it. NumPy must not share the memory."""
    lazy = x.nbytes >= _SLOW_TO_COPY and x.is_cpu and x.is_contiguous() and x.untyped_storage().resizable()
    return torch._lazy_clone(x) if lazy else x.clone()


def as_floats(values: Any) -> Tensor:
    """A tensor of floats. Whole numbers and Python's floats become float64."""
    try:
        tensor = (
            values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))
        )
    except TypeError, ValueError:
        raise InputError(f"Expected a number or an array of numbers, not {values!r:.60}.") from None
    if tensor.is_complex():
        raise InputError("Operators work on real numbers. Use torch.view_as_real for complex ones.")
    return tensor if tensor.is_floating_point() else tensor.double()


def finite_floats(name: str, values: Any) -> Tensor:
    """A copy, so that later edits of the caller's array cannot falsify a constant."""
    tensor = as_floats(values).clone()
    if not tensor.isfinite().all():
        raise InputError(f"{name} must be finite, but it holds NaN or an infinity.")
    return tensor


def fitted(name: str, values: Tensor, x: Tensor) -> Tensor:
    """`values` with the dtype and device of `x[trials, blocks, ...]`, if they broadcast to one state."""
    state = x.shape[1:]
    pairs = zip(reversed(values.shape), reversed(state), strict=False)
    if values.ndim > len(state) or any(own not in (1, wanted) for own, wanted in pairs):
        raise InputError(
            f"{name} has shape {list(values.shape)}, which does not fit the state's {list(state)}."
        )
    return values.to(x)


def check_operators(*operators: object) -> None:
    for operator in operators:
        if not isinstance(operator, Operator):
            raise InputError(
                f"Expected an Operator, not {type(operator).__name__}. Wrap a function in Operator(function)."
            )


def _with_gains(given: Constants, gains: Gains) -> Constants:
    """The norm of the gain matrix is a Lipschitz constant."""
    if gains is None or math.isfinite(given.lipschitz):
        return given
    return given._replace(lipschitz=float(np.linalg.norm(gains, 2)) * (1 + ROUNDING))


def _checked_gains(gains: ArrayLike) -> NDArray[np.float64]:
    matrix = finite_floats("gains", gains).double().cpu().numpy()
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1] or (matrix < 0).any():
        raise InputError("gains must be a blocks x blocks matrix with no negative entry.")
    return matrix
