"""Models that may branch share their constant buffers, and a wrong guess leaves no mark on a run."""

import pytest
import torch
from small_federations import assert_same_weights, labelled, numbers, plain_fedavg, seeded
from torch import nn
from torch.nn import functional

import fedpoint as fp
from fedpoint.engines.simulator.assembly import Assembly

CLIENTS = labelled((6, 5, 4))
CLIENTS[1][0][:, 0] = 7  # Only this client takes the branch, so the survey misses it.
STEPS = {"lr": 0.1, "local_steps": 2, "batch_size": None}
PARAMETERS = 15


class Branching(nn.Module):
    def __init__(self, write=None, dropout=0.0):
        super().__init__()
        self.write, self.dropout, self.layer = write, dropout, nn.Linear(4, 3)
        self.register_buffer("table", torch.randn(50, 4))
        self.register_buffer("shift", torch.zeros(4))
        self.register_buffer("visits", torch.tensor(3))

    def forward(self, x):
        if x[0, 0] == 7 and self.write:
            self.write(self, x)
        x = x + self.table[: len(x)] + self.shift * self.visits
        return self.layer(functional.dropout(x, self.dropout, self.training))


def in_place(model, x):
    model.shift.add_(x.mean(0), alpha=0.01)


def through_data(model, x):
    model.shift.data += 0.1


def by_replacement(model, x):
    model.shift = model.shift + 0.1


def downwards_too(model, x):
    model.visits -= 1
    model.shift += 0.1


def make(*arguments):
    return seeded(lambda: Branching(*arguments)).double()


def carry_every_buffer(monkeypatch):
    monkeypatch.setattr(Assembly, "share_still_buffers", lambda self: None)


@pytest.mark.parametrize(
    ("write", "values"),
    [(None, 0), (in_place, 4), (through_data, 4), (by_replacement, 4), (downwards_too, 5)],
)
def test_only_buffers_that_move_travel(write, values):
    result = fp.simulate(make(write), CLIENTS, fp.FedAvg(**STEPS), rounds=2)
    assert_same_weights(result.model, plain_fedavg(make(write), CLIENTS, rounds=2, lr=0.1, steps=2))
    assert result.history["bytes_up"].tolist()[1:] == [3 * 8 * (PARAMETERS + values)] * 2


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (fp.Scaffold(**STEPS), {"chunk": 1, "trials": 2}),
        (fp.SAVIC(**STEPS), {"uplink": fp.TopK(0.5), "downlink": fp.Quantize(4)}),
        (fp.FedAvg(**STEPS), {"participation": fp.Buffered(2, [1.0, 2.0, 1.0]), "trials": 2}),
        (fp.FedVARP(**STEPS), {"participation": fp.Trace([[1, 0, 1]] * 3 + [[1, 1, 1]] * 5)}),
    ],
)
def test_a_round_that_is_run_again_starts_from_the_same_state(method, options, monkeypatch):
    def run():
        return fp.simulate(make(downwards_too, 0.2), CLIENTS, method, rounds=8, test=CLIENTS[0], **options)

    shared = run()
    carry_every_buffer(monkeypatch)
    carried = run()
    assert shared.model.shift.any()
    for one, other in zip(shared.models, carried.models, strict=True):
        assert_same_weights(one, other)
    columns = ["train_loss", "test_loss", "clients"]
    assert (shared.history[columns] - carried.history[columns]).abs().max(axis=None) < 1e-12


@pytest.mark.parametrize("pause", [1, 3])
def test_a_run_continues_exactly_before_or_after_a_buffer_first_moves(pause, tmp_path):
    def run(rounds, **options):
        late = fp.Trace([[1, 0, 1]] * 2 + [[1, 1, 1]] * 2)
        model = make(downwards_too, 0.2)
        return fp.simulate(model, CLIENTS, fp.Scaffold(**STEPS), rounds=rounds, participation=late, **options)

    run(pause, checkpoint=tmp_path)
    continued, straight = run(4, checkpoint=tmp_path), run(4)
    assert_same_weights(continued.model, straight.model, 0)
    assert numbers(continued).equals(numbers(straight))


def test_workers_give_up_a_guess_together_and_take_that_up_again(tmp_path):
    def run(rounds, **options):
        late = fp.Trace([[1, 0, 1]] + [[1, 1, 1]] * 2)
        method = fp.Scaffold(**STEPS)
        return fp.simulate(make(in_place), CLIENTS, method, rounds=rounds, participation=late, **options)

    run(2, checkpoint=tmp_path, workers=2)
    assert_same_weights(run(3, checkpoint=tmp_path, workers=2).model, run(3).model)


def test_a_state_that_carries_every_buffer_and_does_not_list_them_continues(monkeypatch):
    def simulation():
        return fp.Simulation(make(downwards_too), CLIENTS, fp.FedAvg(**STEPS), rounds=2)

    later = simulation()
    carry_every_buffer(monkeypatch)
    earlier = simulation()
    next(iter(earlier))
    later.load_state_dict({name: one for name, one in earlier.state_dict().items() if name != "carried"})
    assert_same_weights(later.run().model, earlier.run().model, 0)


def test_a_checkpoint_continues_when_a_release_takes_its_model_for_opaque(tmp_path, monkeypatch):
    def run(rounds, **options):
        model = seeded(lambda: nn.Linear(4, 3).double())
        model.register_buffer("unused", torch.ones(3))
        return fp.simulate(model, CLIENTS, fp.FedAvg(**STEPS), rounds=rounds, **options)

    straight, _ = run(2), run(1, checkpoint=tmp_path)
    monkeypatch.setattr("fedpoint.models.survey._evident_obstacle", lambda *_: "a new finding")
    assert_same_weights(run(2, checkpoint=tmp_path).model, straight.model)


def into_the_next_row(model, x):
    model.table[45 + model.visits] = x[0]
    model.visits += 1


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_that_comes_of_sharing_is_not_the_users(workers):
    # The table has room for one client's writes in a round, and not two.
    clients = [*CLIENTS, *[CLIENTS[1]] * 3]
    result = fp.simulate(make(into_the_next_row), clients, fp.FedAvg(**STEPS), rounds=1, workers=workers)
    assert_same_weights(
        result.model, plain_fedavg(make(into_the_next_row), clients, rounds=1, lr=0.1, steps=2)
    )
    with pytest.raises(IndexError):
        fp.simulate(make(into_the_next_row), clients, fp.FedAvg(**STEPS), rounds=2, workers=workers)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_passing_error_is_not_blamed_on_buffers_that_stood_still(workers, tmp_path):
    def fail_once(model, x):
        if not (flag := tmp_path / "flag").exists():
            flag.touch()
            raise OSError("a passing fault")

    with pytest.raises(OSError, match="a passing fault"):
        fp.simulate(make(fail_once), CLIENTS, fp.FedAvg(**STEPS), rounds=1, workers=workers)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(4, 3)
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        if len(x) == 5:
            self.shift.add_(x.mean(0))
        return self.layer((x + self.shift)[None])[0][0]


def test_stacked_lanes_get_their_own_copies_of_a_buffer_that_they_fail_to_write_to():
    model, clients = seeded(Recurrent).double(), labelled((6, 5, 5))
    result = fp.simulate(model, clients, fp.FedAvg(**STEPS), rounds=2, mode="stacked", device="cpu")
    assert_same_weights(result.model, plain_fedavg(model, clients, rounds=2, lr=0.1, steps=2))


class CountsEvaluations(Branching):
    def forward(self, x):
        if not self.training:
            self.visits += 1
        return super().forward(x)


def test_what_a_trial_call_writes_in_eval_mode_stays_out_of_the_model():
    model = seeded(CountsEvaluations).double()
    assert fp.simulate(model, CLIENTS, fp.FedAvg(**STEPS), rounds=2, test=CLIENTS[0]).model.visits == 3


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(2**16, 6), nn.Linear(6, 3)
        self.register_buffer("constant", torch.ones(6))

    def forward(self, x):
        if x[0, 0] == 7:
            self.words.weight.data.mul_(0.9)
        return self.head(functional.dropout(self.words(x.abs().long()).mean(1) * self.constant, 0.2))


def test_a_hidden_write_to_a_table_changes_neither_the_masks_nor_a_continued_run(tmp_path):
    def run(rounds, **options):
        model = seeded(Words).double()
        return fp.simulate(model, CLIENTS, fp.FedAvg(**STEPS), rounds=rounds, device="cpu", **options).model

    run(1, checkpoint=tmp_path)
    assert_same_weights(run(3, checkpoint=tmp_path), run(3), 0)


class Rotating(nn.Module):
    def __init__(self, moves):
        super().__init__()
        self.moves, self.layer = moves, nn.Linear(4, 3)
        self.register_buffer("turn", torch.polar(torch.ones(4), torch.arange(4.0)))

    def forward(self, x):
        if self.moves:
            self.turn *= 1j
        return self.layer((x * self.turn).imag if x.sum() > 0 else x)


def test_a_complex_buffer_keeps_its_value_or_is_refused():
    model = seeded(lambda: Rotating(False)).double()
    result = fp.simulate(model, CLIENTS, fp.FedAvg(**STEPS), rounds=1)
    assert torch.equal(result.model.turn, model.turn)
    with pytest.raises(fp.InputError, match="turn is complex"):
        fp.simulate(Rotating(True), CLIENTS, fp.FedAvg(**STEPS), rounds=1)
