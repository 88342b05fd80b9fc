"""SAVIC: local steps under a diagonal scaling (Chezhegov et al., arXiv:2406.00846)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from fedpoint.data.batches import Sampling
from fedpoint.errors import InputError, check_choice, check_number
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.numbers import Schedule, is_used
from fedpoint.methods.part import Part
from fedpoint.methods.protocol import Clients, Constants, Exchange, Setting, State, Summary
from fedpoint.methods.scaling import KINDS, EarlyLimit, LocalScaling, Rule, SharedScaling
from fedpoint.methods.steps import AverageIterate, DriftCorrection, Momentum

_UNSCALED_LR = 0.01


@dataclass(frozen=True, kw_only=True)
class SAVIC(LocalMethod):
    """Local steps `y -= lr * u / D`, where `u` is the momentum and `D` a positive vector.

    `D = max(raw, floor, relative_floor * mean(raw))`, or `raw + floor` with `additive_floor`, where `raw`
    comes from smoothed squared gradients ("adam", "rmsprop", "adagrad") or from Hessian-vector products
    ("adahessian", "oasis"). `lr`, `beta` and `floor` default to the scaling's own.

    With `scope="global"` all clients share `D`. It is measured on the last round's steps ("accumulated"), or
    in an extra exchange on a new batch ("fresh-squares", "fresh-mean", and always for Hessian scalings).
    With the default statistic, floor and momentum, gradients are clamped to `10 D` in the first 100 steps.
    With `scope="local"` each client updates its own `D` at each step, and `statistic` plays no part. That
    converges to the wrong point when the clients' data differ.

    >>> SAVIC(lr=1e-3, scaling="adam", local_steps=18, batch_size=256)
    """

    lr: Schedule = None  # type: ignore[assignment]
    scaling: str = "adam"
    scope: str = "global"
    statistic: str = "accumulated"
    momentum: float = 0.9
    beta: float | None = None
    floor: float | None = None
    relative_floor: float = 0.01
    additive_floor: bool = False
    heavy_ball: bool = False
    correct_drift: bool = False
    ceiling: float | None = None
    """Declares `D <= ceiling`. It also caps D's growth, draws batches afresh and averages the iterates."""
    strong_convexity: float | None = None
    """The mu of that cap. None takes it from a built-in convex model, and 0 for any other."""

    stackable: ClassVar[tuple[str, ...]] = (*LocalMethod.stackable, "momentum", "beta", "floor")

    def __post_init__(self) -> None:
        check_choice("scaling", self.scaling, (*KINDS, "none"))
        check_choice("scope", self.scope, ("global", "local"))
        check_choice("statistic", self.statistic, ("accumulated", "fresh-squares", "fresh-mean"))
        kind = KINDS.get(self.scaling)
        if self.lr is None:
            object.__setattr__(self, "lr", kind.lr if kind else _UNSCALED_LR)
        super().__post_init__()
        check_number("momentum", self.momentum, least=0, below=1)
        check_number("relative_floor", self.relative_floor, least=0)
        if self.beta is not None:
            check_number("beta", self.beta, least=0, below=1)
        if self.floor is not None:
            check_number("floor", self.floor, above=0)
        if kind and kind.curvature and self.gradient is not None:
            raise InputError(
                f"scaling={self.scaling!r} needs Hessian-vector products, which zeroth-order gradients rule "
                "out. Use scaling='adam'."
            )
        if self.ceiling is not None:
            self._check_ceiling()

    def _check_ceiling(self) -> None:
        if self.scaling == "none" or self.scope != "global":
            raise InputError("A ceiling bounds a shared scaling. Choose a scaling, and scope='global'.")
        check_number("ceiling", self.ceiling, least=float(self.rule.floor))
        if callable(self.lr):
            raise InputError(
                "With a ceiling, lr must be one number, since the cap on D's growth rests on it."
            )
        if self.strong_convexity is not None:
            check_number("strong_convexity", self.strong_convexity, least=0)
        if self.eta >= 1:
            raise InputError(f"lr={self.lr} is too large to certify: keep it below floor / (4 * smoothness).")
        object.__setattr__(self, "stackable", ())

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """The paper's experiment: a fresh statistic each round, beta 0.999 and heavy-ball momentum 0.9."""
        preset: dict[str, Any] = {"statistic": "fresh-squares", "beta": 0.999, "relative_floor": 0.0}
        preset["heavy_ball"] = True
        return cls(**preset | settings)

    @classmethod
    def certified(cls, *, lr: float, floor: float, ceiling: float, **settings: Any) -> Self:
        """The form that the bounds cover: no momentum, and `floor <= D <= ceiling` with capped growth."""
        preset: dict[str, Any] = {"statistic": "fresh-squares", "momentum": 0.0, "relative_floor": 0.0}
        return cls(lr=lr, floor=floor, ceiling=ceiling, **preset | settings)

    @property
    def rule(self) -> Rule:
        kind = KINDS[self.scaling]
        floor = kind.floor if self.floor is None else self.floor
        return Rule(kind, self.beta, floor, self.relative_floor, self.additive_floor, self.ceiling, self.l2)

    @property
    def eta(self) -> float:
        """`lr * mu / (2 * the largest D)`: with a ceiling, D grows by at most `1 + eta` a round."""
        assert self.ceiling is not None and not callable(self.lr)
        largest = self.ceiling + float(self.rule.floor) * self.additive_floor
        return self.lr * (self.strong_convexity or 0.0) / (2 * largest)

    @property
    def shared_scaling(self) -> SharedScaling | None:
        if self.scaling == "none" or self.scope == "local":
            return None
        accumulated = self.statistic == "accumulated" and not KINDS[self.scaling].curvature
        return SharedScaling(self.rule, accumulated, None if self.ceiling is None else 1 + self.eta)

    @property
    def needs_constants(self) -> bool:
        return self.ceiling is not None and self.strong_convexity is None

    def with_constants(self, constants: Constants) -> Self:
        return replace(self, strong_convexity=constants.strong_convexity)

    def check(self, setting: Setting) -> None:
        if setting.asynchronous and (shared := self.shared_scaling) and not shared.accumulated:
            raise InputError(
                "A fresh statistic makes every round wait for an extra exchange, which Buffered clients "
                "do not hold. Use statistic='accumulated' with a gradient scaling, or scope='local'."
            )

    @property
    def _limits_early_steps(self) -> bool:
        """It belongs to the default for networks, not to the paper's forms or the certified one."""
        shared = self.shared_scaling
        return bool(
            shared and shared.accumulated and shared.rule.guards_small_entries and is_used(self.momentum)
        )

    def parts(self) -> Sequence[Part]:
        parts: list[Part] = []
        if self.scaling != "none":
            parts.append(self.shared_scaling or LocalScaling(self.rule))
        if self._limits_early_steps:
            parts.append(EarlyLimit())
        if self.correct_drift:
            parts.append(DriftCorrection())
        if is_used(self.momentum):
            parts.append(Momentum(self.momentum, heavy_ball=self.heavy_ball or self.scaling == "none"))
        if self.ceiling is not None:
            parts.append(AverageIterate(1 - self.eta))
        return parts

    def sampling(self, round: int) -> Sampling:
        return super().sampling(round)._replace(fresh=self.ceiling is not None)

    def exchanges(self, server: State, round: int) -> Sequence[Exchange]:
        if (shared := self.shared_scaling) is None:
            return (Exchange("train"),)
        if not shared.accumulated:
            return Exchange("measure"), Exchange("train")
        if 0 in server["scaling_mass"].tolist():
            return Exchange("measure", trials=server["scaling_mass"] == 0, setup=True), Exchange("train")
        return (Exchange("train"),)

    def send(self, exchange: str, server: State) -> State:
        return {"x": server["x"]} if exchange == "measure" else super().send(exchange, server)

    @property
    def _squares_the_mean(self) -> bool:
        return self.statistic == "fresh-mean" and not KINDS[self.scaling].curvature

    def reply(self, exchange: str, message: State, state: State, clients: Clients) -> State:
        if exchange != "measure":
            return super().reply(exchange, message, state, clients)
        rule, y = self.rule, clients.workspace(message["x"])
        (batch,) = clients.batches(Sampling(self.batch_size, steps=1, purpose="statistic"))
        measured = rule.curvature(batch, y) if rule.kind.curvature else self.estimate(batch, y)
        if rule.kind.squared and not self._squares_the_mean:
            measured = measured.square()
        return {"statistic": measured, "steps": clients.steps(self.sampling(clients.round))}

    def update(self, exchange: str, server: State, summary: Summary) -> State:
        if exchange != "measure":
            return super().update(exchange, server, summary)
        shared, statistic = self.shared_scaling, summary.mean["statistic"]
        assert shared is not None
        return shared.refresh(
            server, statistic.square() if self._squares_the_mean else statistic, summary.mean["steps"]
        )
