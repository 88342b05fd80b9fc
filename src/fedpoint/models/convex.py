"""Linear models that know their loss, its derivatives in closed form, and its constants.

Shapes: G groups of R rows with F features, K parameter vectors per group, C outputs, and P parameters laid
out as `weight.flatten()` and then `bias`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedpoint.errors import InputError, check_count, check_number
from fedpoint.models import cpu_products
from fedpoint.models.block import Block

DEFAULT_L2 = 1e-3


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    if left.shape[0] == 1 and cpu_products.is_large(left.shape[1], right[0]):
        return cpu_products.product(left[0], right[0])[None]
    return (cpu_products.stacked_product if cpu_products.has_small_kernels() else torch.bmm)(left, right)


class ConvexModel(nn.Module, ABC):
    """A linear map in float64 that starts at zero, with the objective `mean loss + l2/2 |parameters|^2`."""

    curvature: ClassVar[float]
    """The most that one row's loss curves, as a function of its outputs."""
    slope: ClassVar[float | None]
    """The most that it slopes, if there is a limit."""

    def __init__(self, features: int, outputs: int, l2: float, bias: bool) -> None:
        super().__init__()
        check_count("features", features)
        check_number("l2", l2, least=0)
        self.features, self.outputs, self.l2 = int(features), int(outputs), float(l2)
        self.weight = nn.Parameter(torch.zeros(outputs, features, dtype=torch.float64))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(self.weight.new_zeros(outputs)) if bias else None)

    def extra_repr(self) -> str:
        classes = f"classes={self.outputs}, " if self.outputs > 1 else ""
        return f"features={self.features}, {classes}l2={self.l2:g}, bias={self.bias is not None}"

    def forward(self, x: Tensor) -> Tensor:
        self._check_features(x, x.ndim > 0)
        output = functional.linear(x.to(self.weight.dtype), self.weight, self.bias)
        return output.squeeze(-1) if self.outputs == 1 else output

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean loss on the data, without the penalty."""

    @abstractmethod
    def encode(self, target: Tensor) -> Tensor:
        """Checked targets `[rows]`, in the form that `block` takes."""

    def predict(self, output: Tensor) -> Tensor | None:
        """The predicted classes, numbered as `classes` numbers them. None for a regression."""
        return None

    def classes(self, target: Tensor) -> Tensor | None:
        return None

    def block(self, x: Tensor, encoded: Tensor, row_weights: Tensor | None = None) -> Block:
        """Prepare `x[G, R, F]`. A group's row weights sum to 1 and are 0 on padding. None means `1 / R`."""
        self._check_features(x, x.ndim == 3, leading=1)
        encoded = encoded.to(x.dtype) if encoded.is_floating_point() else encoded
        weights = None if row_weights is None else row_weights.to(x.dtype)
        return Block(x, encoded, weights, self.bias is not None)

    def value_and_gradient(self, z: Tensor, block: Block) -> tuple[Tensor, Tensor]:
        """Each group's objective `[G, K]` and gradient `[G, K, P]` at `z[G, K, P]`."""
        gradient = z * self.l2
        value = (gradient * z).sum(2).mul_(0.5)
        for part in block.parts(z.shape[1] * self.outputs):
            losses, slopes = self._losses_and_slopes(self._outputs(z, part), part.encoded[:, None, None])
            value += losses.mul_(part.weights[:, None, None]).sum((2, 3))
            self._pull_back(gradient, slopes, part.x, part.weights)
        return value, gradient

    def in_runs(self, z: Tensor, edges: Sequence[int], block: Block) -> tuple[Tensor, Tensor] | None:
        """The same at `z[N, P]`, where group g has the vectors from `edges[g]` to `edges[g + 1]` and weighs
        its real rows equally. None unless the model has a quicker way for this case."""
        return None

    def hessian_product(self, z: Tensor, v: Tensor, block: Block) -> Tensor:
        """The Hessian at `z` times `v`, both `[G, K, P]`."""
        return self.hessian_operator(z, block)(v)

    def hessian_operator(self, z: Tensor, block: Block) -> Callable[[Tensor], Tensor]:
        """`hessian_product` for many vectors at one `z`, whose curvatures are found once."""
        parts = [(part, *self.row_curvatures(z, part)) for part in block.parts(z.shape[1] * self.outputs)]

        def times(v: Tensor) -> Tensor:
            product = v * self.l2
            for part, diagonal, coupling in parts:
                change = self._outputs(v, part)
                curved = diagonal * change
                if coupling is not None:
                    curved.addcmul_(coupling, (coupling * change).sum(2, keepdim=True), value=-1)
                self._pull_back(product, curved, part.x, part.weights)
            return product

        return times

    def row_curvatures(self, z: Tensor, block: Block) -> tuple[Tensor, Tensor | None]:
        """d and u, `[G, K, C, R]`, such that a row's loss has the Hessian `diag(d) - u u^T`."""
        return self._curvatures(self._outputs(z, block))

    def hessian_diagonal(self, z: Tensor, block: Block) -> Tensor:
        result = z.new_full(z.shape, self.l2)
        for part in block.parts(z.shape[1] * self.outputs):
            diagonal, coupling = self.row_curvatures(z, part)
            own = diagonal if coupling is None else diagonal - coupling.square()
            self._pull_back(result, own, part.x.square(), part.weights)
        return result

    def hessian(self, z: Tensor, block: Block) -> Tensor:
        """The whole Hessian, `[G, K, P, P]`."""
        groups, vectors, size = z.shape
        width = size // self.outputs
        by_output = z.new_zeros(groups, vectors, self.outputs, width, self.outputs, width)
        matrix = by_output.view(groups, vectors, size, size)
        for part in block.parts(vectors * size):
            diagonal, coupling = self.row_curvatures(z, part)
            design, weights = part.design()[:, None, None], part.weights[:, None, None]
            grams = (design * (diagonal * weights)[..., None]).mT @ design
            by_output.diagonal(0, 2, 4).add_(grams.movedim(2, -1))
            if coupling is not None:
                coupled = (design.mT * (coupling * weights.sqrt())[:, :, :, None]).flatten(2, 3)
                matrix -= coupled @ coupled.mT
        matrix.diagonal(0, 2, 3).add_(self.l2)
        position = torch.arange(size, device=z.device).view(self.outputs, width)
        order = torch.cat([position[:, : self.features].flatten(), position[:, self.features :].flatten()])
        return matrix[:, :, order[:, None], order] if self.outputs > 1 else matrix

    def smoothness(self, block: Block) -> Tensor:
        """An upper bound `[G]` on the Hessian's eigenvalues that holds at every z, penalty included."""
        bound = (self.curvature * block.largest_eigenvalue() + self.l2).to(block.x.dtype)
        return bound.nextafter(bound.new_tensor(math.inf))

    def row_smoothness(self, block: Block) -> Tensor:
        """The same for each row alone, `[G, R]`, penalty included."""
        return block.row_norms().square_().mul_(self.curvature).add_(self.l2)

    def row_gradient_bounds(self, block: Block) -> Tensor | None:
        """A bound `[G, R]` on the length of each row's gradient, without the penalty, if there is one."""
        return None if self.slope is None else self.slope * block.row_norms()

    @abstractmethod
    def _losses_and_slopes(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss `[G, K, 1, R]` and its derivative. May overwrite `outputs[G, K, C, R]`."""

    @abstractmethod
    def _curvatures(self, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """What `row_curvatures` returns, from the outputs."""

    def _outputs(self, z: Tensor, block: Block) -> Tensor:
        groups, vectors, _ = z.shape
        count = self.outputs * self.features
        weight = z[..., :count].reshape(groups, vectors * self.outputs, self.features)
        outputs = _multiply(weight, block.x.mT).unflatten(1, (vectors, self.outputs))
        return outputs.add_(z[..., count:, None]) if block.bias else outputs

    def _pull_back(self, total: Tensor, slopes: Tensor, x: Tensor, weights: Tensor) -> None:
        """Add to `total[G, K, P]` the weighted sum over rows of `slopes[G, K, C, R]` times the row."""
        count = self.outputs * self.features
        slopes *= weights[:, None, None]
        total[..., :count].add_(_multiply(slopes.flatten(1, 2), x).view(*total.shape[:2], count))
        if total.shape[2] > count:
            total[..., count:].add_(slopes.sum(3))

    def _check_features(self, x: Tensor, enough_axes: bool, leading: int = 0) -> None:
        if not enough_axes or x.shape[-1] != self.features:
            raise InputError(
                f"{type(self).__name__}({self.features}) takes inputs of shape [rows, {self.features}], not "
                f"{list(x.shape[leading:])}. Flatten each row, and build the model with that many features."
            )

    def _per_row(self, target: Tensor) -> Tensor:
        if target.ndim == 0 or target.shape[1:] not in ((), (1,)):
            raise InputError(
                f"{type(self).__name__} takes one target per row, not targets of shape {list(target.shape)}."
            )
        return target.flatten()


class Logistic(ConvexModel):
    """Logistic regression: the loss is `log(1 + exp(-label * output))`, for labels 0/1 or -1/1."""

    curvature = 0.25
    slope = 1.0

    def __init__(self, features: int, l2: float = DEFAULT_L2, bias: bool = True) -> None:
        super().__init__(features, 1, l2, bias)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        margins = torch.where(self._per_row(target) > 0, output, -output)
        return -functional.logsigmoid(margins).mean()

    def encode(self, target: Tensor) -> Tensor:
        labels = self._per_row(target).double()
        positive = labels == 1
        if not ((positive | (labels == 0)).all() or (positive | (labels == -1)).all()):
            found = ", ".join(f"{label:g}" for label in labels.unique()[:6].tolist())
            raise InputError(
                f"Logistic takes labels 0 and 1, or -1 and 1, but the labels include {found}. "
                "Recode them, or use Softmax for more than two classes."
            )
        return positive.to(self.weight.dtype) * 2 - 1

    def predict(self, output: Tensor) -> Tensor:
        return (output > 0).long()

    def classes(self, target: Tensor) -> Tensor:
        return (self._per_row(target) > 0).long()

    def in_runs(self, z: Tensor, edges: Sequence[int], block: Block) -> tuple[Tensor, Tensor] | None:
        groups, rows, features = block.x.shape
        small = z.is_cpu and z.dtype == torch.float64 and groups * rows * features <= 2**20
        return (
            block.signed.value_and_gradient(z, edges, self.l2) if small and edges[-1] >= 4 * groups else None
        )

    def _losses_and_slopes(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        opposite = -encoded
        wrongness = outputs.mul_(opposite)
        return functional.softplus(wrongness, threshold=40), wrongness.sigmoid_().mul_(opposite)

    def _curvatures(self, outputs: Tensor) -> tuple[Tensor, None]:
        lesser = outputs.abs().neg_().sigmoid_()
        return lesser * (1 - lesser), None


class Softmax(ConvexModel):
    """Multinomial logistic regression: the loss is the cross-entropy, for labels 0 to `classes - 1`."""

    curvature = 0.5
    slope = math.sqrt(2)

    def __init__(self, features: int, classes: int, l2: float = DEFAULT_L2, bias: bool = True) -> None:
        check_count("classes", classes, least=2)
        super().__init__(features, classes, l2, bias)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(output, self.classes(target))

    def encode(self, target: Tensor) -> Tensor:
        labels = self.classes(target)
        wrong = (labels != target.flatten()) | (labels < 0) | (labels >= self.outputs)
        if wrong.any():
            raise InputError(
                f"Softmax with {self.outputs} classes takes whole labels from 0 to {self.outputs - 1}, "
                f"but one is {target.flatten()[wrong][0].item():g}. Recode the labels, or raise classes."
            )
        return labels

    def predict(self, output: Tensor) -> Tensor:
        return output.argmax(-1)

    def classes(self, target: Tensor) -> Tensor:
        return self._per_row(target).long()

    def _losses_and_slopes(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        label = encoded.expand(*outputs.shape[:2], 1, -1)
        own = outputs.sub_(outputs.amax(2, keepdim=True)).gather(2, label)
        # Summing the other classes apart keeps the small loss of a confident, right answer.
        others = outputs.exp_().scatter_(2, label, 0.0).sum(2, keepdim=True)
        slopes = outputs.scatter_(2, label, -others).div_(others + own.exp())
        return others.add_(own.expm1()).log1p_().sub_(own), slopes

    def _curvatures(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        chances = outputs.softmax(2)
        return chances, chances


class Ridge(ConvexModel):
    """Least squares: the loss is `(output - target)^2 / 2`."""

    curvature = 1.0
    slope = None

    def __init__(self, features: int, l2: float = DEFAULT_L2, bias: bool = True) -> None:
        super().__init__(features, 1, l2, bias)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - self._per_row(target)).square().mean() / 2

    def encode(self, target: Tensor) -> Tensor:
        return self._per_row(target if target.is_floating_point() else target.double())

    def _losses_and_slopes(self, outputs: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.sub_(encoded).square().mul_(0.5), outputs

    def _curvatures(self, outputs: Tensor) -> tuple[Tensor, None]:
        return torch.ones_like(outputs), None


def has_closed_form(model: nn.Module) -> bool:
    """Whether this is a built-in convex model that nothing has been changed on."""
    hooks = model._forward_hooks, model._forward_pre_hooks, model._backward_hooks, model._backward_pre_hooks
    changed = any(hooks) or {"forward", "loss"} & vars(model).keys()
    plain = all(p.requires_grad and p.itemsize >= 4 and not p._backward_hooks for p in model.parameters())
    return type(model) in (Logistic, Softmax, Ridge) and plain and not changed
