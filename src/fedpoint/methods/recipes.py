"""Named local methods, each a short list of parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fedpoint.errors import InputError, check_number
from fedpoint.methods.local import LocalMethod
from fedpoint.methods.numbers import Number, Schedule, check_rate, is_used
from fedpoint.methods.outer import AdaptiveServer, Nesterov, RememberedUpdates
from fedpoint.methods.part import Part
from fedpoint.methods.scaling import KINDS, LocalScaling, Rule
from fedpoint.methods.steps import DecoupledDecay, DriftCorrection, Momentum, Proximal


@dataclass(frozen=True, kw_only=True)
class FedAvg(LocalMethod):
    """Local SGD. Heavy-ball `momentum`, if given, is averaged along with the models."""

    momentum: float = 0.0
    stackable: ClassVar[tuple[str, ...]] = (*LocalMethod.stackable, "momentum")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("momentum", self.momentum, least=0, below=1)

    def parts(self) -> Sequence[Part]:
        return [Momentum(self.momentum)] if is_used(self.momentum) else []


@dataclass(frozen=True, kw_only=True)
class FedProx(FedAvg):
    """Local SGD on the client's loss plus `mu / 2 * |y - x|^2` (Li et al., 2020)."""

    mu: float = 0.01
    stackable: ClassVar[tuple[str, ...]] = (*FedAvg.stackable, "mu")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("mu", self.mu, least=0)

    def parts(self) -> Sequence[Part]:
        return [Proximal(self.mu), *super().parts()]


@dataclass(frozen=True, kw_only=True)
class Scaffold(LocalMethod):
    """Local SGD with control variates that cancel client drift (Karimireddy et al., 2020; option II)."""

    def parts(self) -> Sequence[Part]:
        return [DriftCorrection()]


@dataclass(frozen=True, kw_only=True)
class FedVARP(LocalMethod):
    """Local SGD in which absent clients count with their latest update (Jhunjhunwala et al., 2022)."""

    mirror: ClassVar[str] = "latest"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aggregate != LocalMethod().aggregate:
            raise InputError("FedVARP keeps a running mean of all updates, so it needs aggregate=fp.Mean().")

    def parts(self) -> Sequence[Part]:
        return [RememberedUpdates()]


@dataclass(frozen=True, kw_only=True)
class FedAdam(LocalMethod):
    """Local SGD, and Adam without bias correction on the server (Reddi et al., 2021)."""

    server_lr: Schedule = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    rule: ClassVar[Literal["adagrad", "adam", "yogi"]] = "adam"
    stackable: ClassVar[tuple[str, ...]] = (*LocalMethod.stackable, "server_lr", "beta1", "beta2")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rate("server_lr", self.server_lr)
        check_number("beta1", self.beta1, least=0, below=1)
        check_number("beta2", self.beta2, least=0, below=1)
        check_number("tau", self.tau, above=0)

    def parts(self) -> Sequence[Part]:
        return [AdaptiveServer(self.rule, self.server_lr, self.beta1, self.beta2, self.tau)]


@dataclass(frozen=True, kw_only=True)
class FedYogi(FedAdam):
    """FedAdam with `v -= (1 - beta2) update^2 sign(v - update^2)`."""

    rule: ClassVar[Literal["yogi"]] = "yogi"


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(FedAdam):
    """FedAdam with `v += update^2`, so `beta2` plays no part, and by default no server momentum."""

    server_lr: Schedule = 0.1
    beta1: float = 0.0
    rule: ClassVar[Literal["adagrad"]] = "adagrad"


@dataclass(frozen=True, kw_only=True)
class DiLoCo(LocalMethod):
    """AdamW on each client, with state of its own, and outer Nesterov momentum (Douillard et al., 2023)."""

    lr: Schedule = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    outer: Part | None = field(default_factory=Nesterov)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("beta1", self.beta1, least=0, below=1)
        check_number("beta2", self.beta2, least=0, below=1)
        check_number("eps", self.eps, above=0)

    @property
    def l2(self) -> Number:
        return 0.0

    def parts(self) -> Sequence[Part]:
        return [
            LocalScaling(Rule(KINDS["adam"], self.beta2, self.eps, additive_floor=True)),
            *([DecoupledDecay(self.weight_decay)] if is_used(self.weight_decay) else []),
            Momentum(self.beta1, heavy_ball=False, shared=False),
        ]
