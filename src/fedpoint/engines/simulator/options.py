"""The keyword arguments of a simulation, checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn

from fedpoint.conditions.compression import Compressor
from fedpoint.conditions.noise import Noise
from fedpoint.conditions.participation import Buffered, Participation, Trace
from fedpoint.engines.distributed.team import Launch, torchrun_launch
from fedpoint.errors import InputError, check_choice, check_count, check_number
from fedpoint.methods.protocol import Setting
from fedpoint.models.losses import Loss


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    rounds: int
    loss: Loss | None = None
    """`(output, target) -> mean loss`. Default: a built-in model's own, else the cross-entropy."""
    objective: Callable[[nn.Module, Any], Tensor] | None = None
    """Instead of `loss`: `(model, batch) -> mean loss`."""
    test: Any = None
    """Held-out data: one set, or a list with one per client."""
    metrics: Mapping[str, Any] | None = None
    """More history columns, each a function of the test data with the arguments of `loss` or `objective`."""
    eval_every: int = 1
    weights: str = "samples"
    participation: Participation | None = None
    uplink: Compressor | None = None
    downlink: Compressor | None = None
    noise: Noise | None = None
    trials: int = 1
    seed: int = 0
    sweep: Mapping[str, Sequence[float]] | None = None
    """Equally long lists for some of the method's numbers. Each variant runs all trials on the same draws."""
    tolerance: float | None = None
    mode: str | None = None
    chunk: int | None = None
    compile: bool | None = None
    device: str | torch.device | None = None
    precision: str | None = None
    workers: int = 1
    """Processes that share each cohort. Under torchrun, any number above 1 means the job's ranks."""
    checkpoint: str | PathLike[str] | None = None
    progress: bool | None = None

    def check(self) -> None:
        for name, least in {"rounds": 0, "seed": 0, "eval_every": 1, "trials": 1, "workers": 1}.items():
            check_count(name, getattr(self, name), least)
        check_choice("weights", self.weights, ("samples", "equal"))
        if self.mode is not None:
            check_choice("mode", self.mode, ("stacked", "sequential"))
        if self.precision is not None:
            check_choice("precision", self.precision, ("bf16",))
        if self.chunk is not None:
            check_count("chunk", self.chunk)
        if self.tolerance is not None:
            check_number("tolerance", self.tolerance, above=0)
        if self.loss is not None and self.objective is not None:
            raise InputError("Give loss or objective, not both.")
        kinds: dict[str, tuple[Any, str]] = {
            "loss": (Callable, "a function (output, target) -> mean loss"),
            "objective": (Callable, "a function (model, batch) -> mean loss"),
            "metrics": (Mapping, "a dict from names to functions"),
            "participation": (
                Participation,
                "fp.Cohort(k), fp.Bernoulli(p), fp.Buffered(...) or fp.Trace(mask)",
            ),
            "uplink": (Compressor, "a compressor such as fp.Quantize(bits=8)"),
            "downlink": (Compressor, "a compressor such as fp.Quantize(bits=8)"),
            "noise": (Noise, "a noise such as fp.Gaussian(0.01)"),
            "compile": (bool, "True or False"),
        }
        for name, (kind, wanted) in kinds.items():
            if (value := getattr(self, name)) is not None and (
                isinstance(value, type) or not isinstance(value, kind)
            ):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
        if isinstance(self.participation, Trace):
            self.participation.check_rounds(self.rounds)

    @property
    def launch(self) -> Launch | None:
        """This process's place among the ranks of torchrun, if they share the simulation."""
        return torchrun_launch() if self.workers > 1 else None

    @property
    def leads(self) -> bool:
        """Whether this process writes the checkpoint and shows the progress."""
        return self.launch is None or self.launch.rank == 0

    def chosen_device(self) -> torch.device:
        try:
            device = torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        except RuntimeError:
            device = None
        if device is None or device.type not in ("cpu", "cuda"):
            raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {self.device!r}.")
        if device.type == "cpu":
            return torch.device("cpu")
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"There is no GPU {str(device)!r} on this machine. Use device='cpu'.")
        torch.cuda.init()
        if device.index is None and self.launch is not None:
            return torch.device("cuda", self.launch.local_rank % torch.cuda.device_count())
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)

    def setting(self, convex: bool, population: int) -> Setting:
        chances = (self.participation or Participation()).probabilities(population)
        return Setting(
            convex,
            partial=chances is None or bool((chances < 1).any()),
            asynchronous=isinstance(self.participation, Buffered),
            compressed=self.uplink is not None or self.downlink is not None,
            noisy=self.noise is not None,
        )
