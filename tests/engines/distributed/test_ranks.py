"""LocalOptimizer on real ranks."""

import pytest
import torch
from engines.distributed.optimizer_cases import ROUNDS, RUNS, SIZES
from engines.distributed.problems import clients, network, weights
from engines.distributed.processes import HERE, Reports, torchrun

import fedpoint as fp

pytestmark = pytest.mark.xdist_group("optimizer ranks")


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(3, HERE / "optimizer_cases.py", folder)
    return Reports(folder)


def identical(tensors):
    return all(torch.equal(tensor, tensors[0]) for tensor in tensors)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", RUNS)
def test_ranks_of_unequal_weight_match_the_simulator(reports, name, ranks):
    method, uplink, norm = RUNS[name]
    model = network(norm=norm)
    result = fp.simulate(model, clients(SIZES)[:ranks], method, rounds=ROUNDS, uplink=uplink, device="cpu")
    found, sent = zip(*reports[f"{name}, {ranks}"], strict=True)
    assert len(found) == ranks and identical(found)
    assert (weights(result.model) - weights(model)).abs().max() > 1e-3
    torch.testing.assert_close(found[0], weights(result.model), atol=1e-10, rtol=0)
    assert sum(sent) == result.history["bytes_up"].sum()


def test_parameters_that_one_rank_does_not_use_keep_their_place(reports):
    assert reports["unused"] == [(1.5, 15.0)] * 2


@pytest.mark.parametrize("case", ["bad", "bad, compressed"])
def test_a_bad_update_is_dropped_and_its_state_rolled_back(reports, case):
    for rank, ((value, dropped, diverged, state, warning), all_bad) in enumerate(reports[case]):
        assert (value, dropped, diverged) == (2.0, [(1, 2)], False)
        assert state["control"] == (-1.0, -3.0, 0.0)[rank] and state.get("residual", 0) == 0
        assert "Round 1 dropped rank 2" in warning
        assert all_bad == (2.0, True)


def test_buffers_are_averaged_past_the_server_step_and_constants_stay_home(reports):
    for buffers, sent in reports["buffers"]:
        assert buffers["running_mean"].item() == pytest.approx(5)
        assert buffers["running_var"].item() == pytest.approx(0.005, rel=1e-3)
        assert buffers["num_batches_tracked"].item() == 5
        assert buffers["mask"].dtype == torch.bool and buffers["mask"].tolist() == [True, False]
        assert torch.equal(buffers["constant"], torch.full((1000,), 0.1))
        assert sent < 100


def test_a_buffer_that_moves_on_one_rank_is_averaged_over_all(reports):
    assert reports["buffers_that_move_on_one_rank"] == [(1.0, [2.0], [4.0, 4.0], 4 * 8)] * 3


def test_a_round_takes_one_collective_for_a_small_model_and_two_for_a_larger(reports):
    assert reports["collectives"] == [[1, 2]] * 3


@pytest.mark.parametrize("name", ["adam-global", "oasis-global", "median"])
def test_ranks_with_unequal_data_end_each_epoch_alike(reports, name):
    epochs, rounds = zip(*reports[f"unequal {name}"], strict=True)
    assert identical(epochs) and epochs[0].isfinite().all() and not identical(epochs[0])
    assert rounds == (6, 6, 6)


def test_an_aggregator_prepares_an_update_once_while_another_rank_finishes(reports):
    assert reports["prepared_once"] == [0.5] * 3


def test_the_steps_of_an_unfinished_round_count(reports):
    assert reports["last_steps"] == [(1 * 2 + 3 * 4) / 4 + 1] * 3


@pytest.mark.parametrize("name", ["adam-global", "diloco", "Scaffold"])
def test_a_state_saved_at_step_6_synchronizes_at_step_8(reports, name):
    for straight, resumed, course in reports[f"saved {name}"]:
        assert torch.equal(straight, resumed)
        assert course == [(step, step // 4, 0.01 * 0.5 ** (step // 3)) for step in range(7, 13)]


def test_an_overflow_skips_a_step_but_no_synchronization(reports):
    found, rounds, dropped = zip(*reports["overflow_on_one_rank"], strict=True)
    assert identical(found) and found[0].isfinite().all()
    assert rounds == (2, 2, 2) and dropped == ([], [], [])


def test_weights_loaded_before_the_first_step_are_the_start(reports):
    assert reports["later_start"] == [10.5] * 3


def test_every_rank_refuses_a_mismatch(reports):
    for errors in reports["mismatches"]:
        assert all(error.startswith("InputError: Ranks 0 and 1 differ") for error in errors.values())
        assert "weight [2, 3]" in errors["shape"] and "weight [3, 2]" in errors["shape"]
        assert "0.bias [5] torch.float64 not trained" in errors["frozen"]
        assert "local_steps" in errors["method"]


def test_local_steps_send_nothing_and_compression_shrinks_the_wire(reports):
    for written in reports["traffic"]:
        assert written["plain"][0] < 1000
        assert written["plain"][1] > 4 * 500 * 500
        assert written["quantized"][1] < written["plain"][1] / 8


def test_only_a_save_that_is_whole_on_all_ranks_is_resumed(reports):
    for rank, (runs, refusal) in enumerate(reports["checkpoints"]):
        starts, ends = zip(*runs, strict=True)
        assert starts == (0, (5, 4, 5)[rank], 2)
        assert identical(ends)
        assert "No save" in refusal


def test_saving_on_one_rank_is_an_error_and_no_hang(reports):
    assert all("rank 0 wants to save" in error for error in reports["lonely save"])


def test_a_hung_rank_gives_an_error_at_the_timeout(reports):
    (error, seconds, kept), (other, _, _) = reports["hung_rank"]
    assert error.startswith("LostRank") and other.startswith("LostRank")
    assert 2 < seconds < 30
    assert (kept - weights(network())).abs().max() < 0.5
