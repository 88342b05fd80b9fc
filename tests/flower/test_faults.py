"""Late, dead and returning sites, bad replies, and a server that starts again."""

import shutil

import pytest
import torch
from flower.fake_grid import (
    TRAIN,
    Crash,
    FakeGrid,
    assert_same_model,
    drops,
    is_round,
    job_of,
    rows,
    run,
    simulated,
)
from flwr.app import ConfigRecord, Error, Message, RecordDict
from sklearn.linear_model import LogisticRegression
from torch import nn

import fedpoint as fp

SCAFFOLD = fp.Scaffold(local_steps=3, batch_size=8)
LINKS = {"uplink": fp.TopK(0.4), "downlink": fp.Quantize(6)}


def north_in_round_2(change):
    """North does its work, and `change` says what arrives of it."""

    def meddle(site, request, answer):
        return change(answer()) if site == 1 and is_round(request, 2) else [answer()]

    return meddle


def with_tensor(name, change):
    def changed(reply):
        reply.tensors[name] = change(reply.tensors.get(name))
        return [reply]

    return changed


def with_header(**entries):
    def changed(reply):
        reply.header |= entries
        return [reply]

    return changed


def without_loss(reply):
    del reply.tensors["reply.loss"]
    return [reply]


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("late", lambda reply: []),
        ("wrong round", with_header(ticket="0-abc")),
        ("wrong shape", with_tensor("reply.control_change", lambda tensor: tensor[:, 1:])),
        ("wrong shape", with_tensor("reply.control_change", lambda tensor: tensor.float())),
        ("wrong shape", with_tensor("reply.update", lambda payload: payload[1:])),
        ("wrong shape", with_tensor("reply.update", lambda payload: torch.zeros(1, 5).double())),
        ("wrong shape", with_tensor("reply.extra", lambda _: torch.zeros(1))),
        ("wrong shape", without_loss),
        ("not finite", with_tensor("reply.control_change", lambda tensor: tensor / 0)),
        ("not finite", with_tensor("reply.update", lambda old: torch.cat([old[:16] * 0 + 255, old[16:]]))),
        ("malformed", with_header(fault="words of the site's own")),
    ],
)
def test_a_reply_that_is_not_used_leaves_no_trace_at_either_end(reason, change, tmp_path, caplog):
    result, _ = run(job_of(SCAFFOLD, **LINKS), tmp_path, meddle=north_in_round_2(change))
    assert_same_model(result, simulated(SCAFFOLD, absent=[(2, 1)], **LINKS))
    assert drops(result) == [(2, 1, reason)]
    assert result.history["dropped"].tolist() == [0, 0, 1, 0, 0]
    assert result.notes["remarks"][0].startswith("Round 2: north ")
    assert "Round 2: north " in caplog.text
    assert "own" not in caplog.text


@pytest.mark.parametrize(
    ("reason", "content"),
    [("unreachable", Error(8, "secret")), ("malformed", RecordDict({"other": ConfigRecord({"secret": 1})}))],
)
def test_flowers_errors_and_foreign_messages_are_dropped(reason, content, tmp_path, caplog):
    grid = FakeGrid(job_of(SCAFFOLD, out=tmp_path / "run"), tmp_path)
    grid.meddle = north_in_round_2(lambda reply: [Message(content, reply_to=grid.message)])
    assert drops(grid.run()) == [(2, 1, reason)]
    assert grid.seconds < 10
    assert "secret" not in caplog.text
    assert "Round 2: north" in (tmp_path / "run/report.html").read_text()


def test_a_duplicate_counts_once(tmp_path):
    result, _ = run(job_of(SCAFFOLD), tmp_path, meddle=north_in_round_2(lambda reply: [reply, reply]))
    assert_same_model(result, simulated(SCAFFOLD))
    assert drops(result) == [(2, 1, "duplicate")]


@pytest.mark.parametrize("method", [fp.FedGD(), fp.SAVIC.paper(local_steps=2), fp.LBFGS()], ids=type)
def test_a_site_that_is_away_for_rounds_takes_up_where_it_left(method, tmp_path):
    away = [False]

    def meddle(site, request, answer):
        reply = answer()
        if site == 0 and "exchange" in request.header and "reply.statistic" not in reply.tensors:
            away[0] = request.header["round"] < 2
        return [reply]

    def offline(site, seconds):
        return site == 2 and away[0]

    result, grid = run(job_of(method, rounds=5), tmp_path, meddle=meddle, offline=offline)
    assert drops(result) == [(2, 2, "offline"), (3, 2, "offline")]
    assert_same_model(result, simulated(method, rounds=5, absent=[(2, 2), (3, 2)]))
    assert grid.seconds < 10


def test_a_site_that_dies_in_mid_round_does_not_cost_the_deadline(tmp_path):
    def offline(site, seconds):
        return site == 1 and seconds > 60

    job = job_of(SCAFFOLD, rounds=2, deadline=600)
    result, grid = run(job, tmp_path, meddle=north_in_round_2(lambda reply: []), offline=offline)
    assert drops(result) == [(2, 1, "unreachable")]
    assert_same_model(result, simulated(SCAFFOLD, rounds=2, absent=[(2, 1)]))
    assert grid.seconds < 70


def test_a_site_that_misses_a_rounds_first_exchange_costs_one_deadline(tmp_path):
    method = fp.SAVIC.paper(local_steps=2)
    result, grid = run(job_of(method), tmp_path, meddle=north_in_round_2(lambda reply: []))
    assert_same_model(result, simulated(method, absent=[(2, 1)]))
    assert 10 <= grid.seconds < 20


@pytest.mark.parametrize(("method", "quorum"), [(SCAFFOLD, 3), (fp.LBFGS(), 3), (fp.Auto(), 3)])
def test_short_of_a_quorum_the_round_asks_again(method, quorum, tmp_path):
    losses = iter([True, True, False])
    meddle = north_in_round_2(lambda reply: [] if next(losses) else [reply])
    result, grid = run(job_of(method, quorum=quorum), tmp_path, meddle=meddle)
    assert_same_model(result, simulated(method))
    assert drops(result) == []
    assert [site for site, request in grid.requests if is_round(request, 2)] == [0, 1, 2, 1, 1]


def silent_west(away):
    """West does not answer in the rounds, counted from 0, for which `away` holds."""
    return lambda site, request, answer: [] if site == 2 and away(request.header["round"]) else [answer()]


def distance(result, clients):
    """To the pooled fit of these clients, by scikit-learn."""
    x, y = map(torch.cat, zip(*clients, strict=True))
    pooled = LogisticRegression(alpha=0.1 * len(y), fit_intercept=False, tol=1e-12, solver="newton-cg")
    pooled.fit(nn.functional.pad(x, (0, 1), value=1), y)
    found = torch.cat([result.model.weight[0], result.model.bias]).detach()
    return float((found - torch.from_numpy(pooled.coef_[0])).norm())


@pytest.mark.parametrize("method", [fp.LBFGS(), fp.Auto(local_steps=3)], ids=type)
def test_an_exact_method_goes_on_without_a_dead_site_and_says_so(method, tmp_path):
    job = job_of(method, rounds=200, tolerance=1e-4, patience=1)
    result, _ = run(job, tmp_path, meddle=silent_west(lambda round: round >= 2))
    assert (result.stopped, result.certificate) == ("rounds", None)
    assert result.rounds < 40
    assert distance(result, TRAIN[:2]) < 1e-4
    assert "After round 5 the model was fitted without west, to 66.3% of" in result.notes["remarks"][0]

    later, _ = run(job, tmp_path)
    assert later.stopped == "converged"
    assert distance(later, TRAIN) <= later.certificate <= 1e-4
    assert "pooled fit" not in " ".join(later.notes["remarks"])


def test_an_exact_method_takes_a_returning_site_back(tmp_path):
    job = job_of(fp.LBFGS(), rounds=200, tolerance=1e-4)
    result, _ = run(job, tmp_path, meddle=silent_west(lambda round: 1 <= round < 6))
    assert distance(result, TRAIN) <= result.certificate <= 1e-4
    assert drops(result)[4:6] == [(6, 2, "late"), (7, 2, "rejoining")]


def test_a_site_that_comes_and_goes_does_not_keep_an_exact_method_at_its_start(tmp_path):
    result, _ = run(job_of(fp.LBFGS(), rounds=14), tmp_path, meddle=silent_west(lambda round: round % 4))
    assert distance(result, TRAIN[:2]) < 1e-2


def test_the_start_waits_for_every_site(tmp_path):
    result, _ = run(job_of(SCAFFOLD), tmp_path, offline=lambda site, seconds: site == 1 and seconds < 100)
    assert_same_model(result, simulated(SCAFFOLD))


def test_without_a_quorum_the_server_stops_and_can_go_on_later(tmp_path):
    job = job_of(SCAFFOLD, patience=60)

    def silent(site, request, answer):
        return [] if site > 0 and is_round(request, 3) else [answer()]

    with pytest.raises(TimeoutError, match=r"Round 3 needs 2 .* north missed the deadline; west missed"):
        run(job, tmp_path, meddle=silent)
    assert_same_model(run(job, tmp_path)[0], simulated(SCAFFOLD))


@pytest.mark.parametrize("crash", [5, 13, 16, 22])
def test_a_server_that_crashes_at_any_message_continues_exactly(crash, tmp_path):
    """With two exchanges a round, sites have saved state that the checkpoint knows nothing of."""
    method = fp.SAVIC.paper(local_steps=2, correct_drift=True)
    job, count = job_of(method, rounds=3, **LINKS), iter(range(1, 100))

    def meddle(site, request, answer):
        reply = answer()
        if next(count) == crash:
            raise Crash
        return [reply]

    with pytest.raises(Crash):
        run(job, tmp_path, meddle=meddle)
    result, _ = run(job, tmp_path)
    assert_same_model(result, simulated(method, rounds=3, **LINKS))
    assert result.history["round"].tolist() == [0, 1, 2, 3]


def test_a_finished_run_goes_on_to_more_rounds_but_not_with_other_settings(tmp_path):
    first, _ = run(job_of(SCAFFOLD, rounds=2), tmp_path)
    result, _ = run(job_of(SCAFFOLD, rounds=8, quorum=3), tmp_path)
    assert_same_model(result, simulated(SCAFFOLD, rounds=8))
    assert result.run_id == first.run_id
    assert result.history["test_loss"].notna().all()
    assert len(list(tmp_path.glob("state/north/*/*.safetensors"))) == 2
    with pytest.raises(fp.InputError, match="seed was 0 and is now 1"):
        run(job_of(SCAFFOLD, rounds=8, seed=1), tmp_path)
    with pytest.raises(fp.InputError, match="holds 8 rounds"):
        run(job_of(SCAFFOLD, rounds=2), tmp_path)


def test_a_certificate_needs_every_site_at_the_same_model(tmp_path):
    job = job_of(fp.FedGD(), tolerance=1e3)

    def gone(site, request, answer):
        return [] if site == 1 and request.header["round"] > 0 else [answer()]

    result, _ = run(job, tmp_path, meddle=gone)
    assert (result.stopped, result.rounds, result.certificate) == ("rounds", 4, None)
    assert "A certificate needs all sites" in " ".join(result.notes["remarks"])
    later, _ = run(job, tmp_path)
    expected = simulated(fp.FedGD(), absent=[(2, 1), (3, 1), (4, 1)])
    assert later.certificate == pytest.approx(expected.certificate, abs=1e-10)


def test_a_site_that_lost_its_state_or_changed_its_rows_is_left_out(tmp_path):
    run(job_of(SCAFFOLD, rounds=2), tmp_path)
    shutil.rmtree(tmp_path / "state/east")
    changed = [*TRAIN[:2], rows(seed=5)[2]]
    result, _ = run(job_of(SCAFFOLD, train=changed, rounds=3, quorum=1), tmp_path)
    assert drops(result) == [(3, 0, "lost state"), (3, 2, "changed data")]
    assert result.certificate is None


def test_a_diverging_run_keeps_its_last_good_model(tmp_path):
    method = fp.FedAvg(lr=lambda round: 0.1 if round < 2 else 1e200, local_steps=3)
    result, _ = run(job_of(method), tmp_path)
    assert (result.stopped, result.rounds) == ("diverged", 3)
    assert_same_model(result, simulated(method, rounds=2))


def test_sites_with_another_version_or_other_frozen_weights_cannot_start(tmp_path, monkeypatch):
    at_north = [False]

    def model():
        frozen = nn.Linear(4, 4).requires_grad_(False)
        frozen.bias += at_north[0]
        return nn.Sequential(frozen, nn.Linear(4, 2))

    def meddle(site, request, answer):
        with monkeypatch.context() as patch:
            patch.setattr("fedpoint.flower.site.__version__", "0.0" if site == 2 else fp.__version__)
            at_north[0] = site == 1
            reply, at_north[0] = answer(), False
        return [reply]

    with pytest.raises(TimeoutError, match=r"north builds another model.*west runs another version"):
        run(job_of(fp.FedAvg(), model, patience=1), tmp_path, meddle=meddle)
