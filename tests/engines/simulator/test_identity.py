"""A checkpoint continues under the same settings, however a script refers to them, and under no others."""

import subprocess
import sys
from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from small_federations import labelled, network, vectors
from torch import nn
from torch.nn import functional

import fedpoint as fp
from fedpoint.engines.checkpoints import Checkpoint
from fedpoint.engines.settings import describe

CLIENTS = labelled([4, 4])


def run(folder, rounds, model=None, clients=CLIENTS, lr=0.1, **options):
    method = fp.FedAvg(lr=lr, local_steps=1)
    return fp.simulate(model or network(), clients, method, rounds=rounds, checkpoint=folder, **options)


class Schedule:
    def __init__(self, start):
        self.start, self.seen = start, []

    def __call__(self, round):
        self.seen.append(round)
        return self.at(round)

    def at(self, round):
        return self.start / (1 + round)


@dataclass(slots=True)
class Slotted:
    lr: float


def start_of(settings):
    return settings.lr


class Tempered(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.body, self.temperature = network(), temperature

    def forward(self, x):
        return self.body(x) / self.temperature


def over(value, function):
    return lambda *arguments: function(value, *arguments)


WAYS = {
    "a list": lambda a: {"lr": over([a] * 4, lambda rates, r: rates[r])},
    "an array": lambda a: {"lr": over(np.full(4, a), lambda rates, r: rates[r])},
    "a dict": lambda a: {"lr": over({"lr": a}, lambda settings, r: settings["lr"])},
    "a frozendict": lambda a: {"lr": over(frozendict(lr=a), lambda settings, r: settings["lr"])},
    "a namespace": lambda a: {"lr": over(Namespace(lr=a), lambda settings, r: start_of(settings))},
    "slots": lambda a: {"lr": over(Slotted(a), lambda settings, r: settings.lr)},
    "a callable object": lambda a: {"lr": Schedule(a)},
    "a bound method": lambda a: {"lr": Schedule(a).at},
    "a tensor": lambda a: {"loss": over(torch.tensor(a), lambda s, o, y: functional.cross_entropy(s * o, y))},
    "a model's attribute": lambda a: {"model": Tempered(a)},
    "drift": lambda a: {"clients": over([a], lambda s, r: [(x + r * s[0], y) for x, y in CLIENTS])},
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_value_that_a_function_refers_to_is_a_setting(way, tmp_path):
    run(tmp_path, 2, **way(0.1))
    with pytest.raises(fp.InputError, match="other settings"):
        run(tmp_path, 3, **way(0.2))
    assert torch.equal(vectors(run(tmp_path, 3, **way(0.1))), vectors(run(None, 3, **way(0.1))))


def test_logs_caches_counters_and_unread_settings_may_change(tmp_path):
    arguments, config, schedule = Namespace(lr=0.1, rounds=2), {"decay": 0.5, "rounds": 2}, Schedule(1.0)
    log, cache, calls = {"rates": []}, {}, 0

    def lr(round):
        nonlocal calls
        calls += 1
        cache[round] = arguments.lr * config["decay"] * schedule(round)
        log["rates"].append(cache[round])
        return cache[round]

    run(tmp_path, arguments.rounds, lr=lr)
    arguments.rounds = config["rounds"] = 4
    assert run(tmp_path, arguments.rounds, lr=lr).rounds == 4


def test_a_function_without_a_module_is_described():
    assert describe(eval("lambda r: 1.0", {})) != describe(eval("lambda r: 2.0", {}))


def test_a_lazy_import_counts_as_what_it_stands_for(tmp_path, monkeypatch):
    def schedule(module, start):
        (tmp_path / f"{module}.py").write_text(f"START = {start}")
        namespace = {"__name__": "script"}
        exec(f"lazy from {module} import START\ndef lr(round): return START / (1 + round)", namespace)
        return namespace["lr"]

    monkeypatch.syspath_prepend(tmp_path)
    lr, other = schedule("slow_start", 0.1), schedule("quick_start", 0.2)
    unused = describe(lr)
    assert lr(0) == 0.1
    assert describe(lr) == unused != describe(other)


def test_a_finished_checkpoint_is_read_without_a_write(tmp_path, monkeypatch):
    first = run(tmp_path, 2)
    monkeypatch.delattr(Checkpoint, "save")
    assert torch.equal(vectors(run(tmp_path, 2)), vectors(first))


def test_a_continued_run_still_knows_that_its_data_does_not_replay(tmp_path):
    generator = np.random.default_rng(0)

    def clients(round):
        return [(x + generator.random() * (round == 1), y) for x, y in CLIENTS]

    for rounds in (4, 5):
        result = fp.simulate(fp.Ridge(4), clients, fp.FedGD(), rounds=rounds, checkpoint=tmp_path)
    with pytest.raises(fp.NoGuarantee, match=r"clients\(1\)"):
        result.guarantee()


def test_drift_draws_by_seed_and_round_so_that_its_guarantee_holds():
    def clients(round):
        return [(x + 0.01 * torch.randn_like(x), y) for x, y in CLIENTS]

    result = fp.simulate(fp.Ridge(4, l2=1.0), clients, fp.FedGD(lr=0.05), rounds=5)
    assert (result.history.distance <= result.guarantee()["quantile"]).all()


def test_a_run_continues_after_a_round_without_rows(tmp_path):
    def clients(round):
        return labelled([(1 + round) * (round != 2), 3 * (round != 2)])

    arguments = network(), clients, fp.FedVARP(local_steps=1)
    fp.simulate(*arguments, rounds=3, checkpoint=tmp_path)
    continued = fp.simulate(*arguments, rounds=5, checkpoint=tmp_path)
    assert continued.history.clients.tolist() == [0, 2, 2, 0, 2, 2]
    assert torch.equal(vectors(continued), vectors(fp.simulate(*arguments, rounds=5)))


def test_a_sweep_has_no_guarantee_and_says_why():
    result = fp.simulate(fp.Ridge(4), CLIENTS, fp.FedGD(lr=0.01), rounds=1, sweep={"lr": [0.01, 0.02]})
    with pytest.raises(fp.NoGuarantee, match="sweep="):
        result.guarantee()


def test_the_guarantee_knows_of_the_tolerance():
    result = fp.simulate(fp.Ridge(4, l2=1.0), CLIENTS, fp.FedGD(), rounds=900, tolerance=1e-3)
    assert result.stopped == "converged"
    assert result.history.distance.iloc[-1] <= result.guarantee()["quantile"].iloc[-1]


def test_the_guarantee_knows_what_a_schedule_gave_in_the_run():
    rates = [0.01]
    result = fp.simulate(fp.Ridge(4), CLIENTS, fp.FedGD(lr=lambda round: rates[0]), rounds=2)
    rates[0] = 0.05
    with pytest.raises(fp.NoGuarantee, match=r"was 0\.01"):
        result.guarantee()


def test_an_iterator_left_open_at_exit_saves_its_rounds(tmp_path):
    script = (
        "import sys, numpy as np, fedpoint as fp\n"
        "problem = fp.Ridge(1), [(np.ones((2, 1)), np.ones(2))], fp.FedGD()\n"
        "records = iter(fp.Simulation(*problem, rounds=9, checkpoint=sys.argv[1]))\n"
        "next(records), next(records), next(records)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True).stderr == b""
    problem = fp.Ridge(1), [(np.ones((2, 1)), np.ones(2))], fp.FedGD()
    assert fp.Simulation(*problem, rounds=9, checkpoint=tmp_path).result().rounds == 3
