"""`fp.compare` beside the plain loop, run for each method, setting and seed."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

import fedpoint as fp
from benchmarks.contenders import plain_loop
from benchmarks.job import Job, now, score
from benchmarks.measurement import Measurement


class Tuning(NamedTuple):
    build: Callable[[], Job]
    methods: dict[str, Any]
    grid: dict[str, dict[str, list[Any]]]
    trials: int

    def measure(self, side: str, rounds: int, device: str) -> Measurement:
        """Half of the test rows choose the settings. The score is on the rest, averaged over the methods."""
        torch.manual_seed(0)
        job = replace(self.build(), device=device)
        validation, test = zip(*(part.to(device).chunk(2) for part in job.test), strict=True)
        start = now(device)
        run = self._with_fedpoint if side == "fedpoint" else self._by_hand
        scores = [score(model.to(device), *test) for model in run(job, rounds, validation, test)]
        seconds = now(device) - start
        return Measurement(
            rounds, 1000 * seconds / rounds, seconds, scores={rounds: np.mean(scores, 0).tolist()}
        )

    def _with_fedpoint(self, job: Job, rounds: int, validation: Any, test: Any) -> list[torch.nn.Module]:
        """It also runs each chosen setting again, to test it in every round."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Widen the grid")
            comparison = fp.compare(
                job.model,
                job.clients,
                self.methods,
                rounds=rounds,
                trials=self.trials,
                grid=self.grid,
                validation=validation,
                test=test,
                participation=job.participation,
                device=job.device,
                progress=False,
            )
        return [model for result in comparison.results.values() for model in result.models]

    def _by_hand(self, job: Job, rounds: int, validation: Any, test: Any) -> list[torch.nn.Module]:
        """Comparing curves takes a test in every round, and here the best setting is not known beforehand."""

        def train(method: Any, seed: int) -> torch.nn.Module:
            torch.manual_seed(seed)
            own = replace(job, model=copy.deepcopy(job.model), method=method, test=test, eval_every=1)
            return plain_loop.run(own, rounds).model

        chosen = []
        for name, method in self.methods.items():
            grid = self.grid[name]
            settings = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
            tried = ([train(replace(method, **one), seed) for seed in range(self.trials)] for one in settings)
            chosen += min(tried, key=lambda models: sum(score(model, *validation)[0] for model in models))
        return chosen
