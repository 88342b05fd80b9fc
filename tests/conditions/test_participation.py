import numpy as np
import pytest
from scipy import stats

import fedpoint as fp

UNLIKELY = 1e-4


def attendance(participation, population, rounds, trials=(0,)):
    """How often each client arrives, `[rounds, trials, clients]`."""
    trials = np.array(trials)
    queue, table = (
        participation.start(0, trials, population),
        np.zeros((rounds, len(trials), population), int),
    )
    for round in range(rounds):
        arrivals = participation.draw(0, trials, round, population, queue)
        np.add.at(table[round], (arrivals.trial, arrivals.client), 1)
    return table


def test_every_cohort_is_equally_likely():
    table = attendance(fp.Cohort(2), 5, 50, range(60)).reshape(-1, 5)
    assert table.max() == 1 and (table.sum(1) == 2).all()
    _, counts = np.unique(table, axis=0, return_counts=True)
    assert len(counts) == 10 and stats.chisquare(counts).pvalue > UNLIKELY


def test_bernoulli_clients_come_independently_with_their_own_chances():
    table = attendance(fp.Bernoulli([0, 0.2, 0.7, 1]), 4, 50, range(60)).reshape(-1, 4)
    assert not table[:, 0].any() and table[:, 3].all()
    expected = 3000 * np.outer([0.8, 0.2], [0.3, 0.7]).ravel()
    assert stats.chisquare(np.bincount(2 * table[:, 1] + table[:, 2]), expected).pvalue > UNLIKELY


@pytest.mark.parametrize("participation", [fp.Cohort(3), fp.Bernoulli(0.5), fp.Buffered(3)], ids=repr)
def test_each_trial_has_its_own_draws_whoever_runs_beside_it(participation):
    together = attendance(participation, 8, 10, range(3))
    assert (together[:, 2] == attendance(participation, 8, 10, [2])[:, 0]).all()
    assert (together[:, 2] != together[:, 1]).any()


def test_a_trace_is_replayed_in_every_trial():
    mask = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert attendance(fp.Trace(mask), 3, 3, range(2)).swapaxes(0, 1).tolist() == [mask, mask]


def test_buffered_rounds_follow_the_clock():
    participation, trials = fp.Buffered(2, lambda client, round: [1.0, 2.0, 4.5][client]), np.array([0])
    queue, rounds = participation.start(0, trials, 3), []
    for round in range(3):
        arrivals = participation.draw(0, trials, round, 3, queue)
        rounds.append((queue["clock"].item(), arrivals.client.tolist(), arrivals.staleness.tolist()))
    assert rounds == [(2.0, [0, 1], [0, 0]), (4.0, [0, 1], [0, 0]), (5.0, [0, 2], [0, 2])]


def test_buffered_clients_arrive_in_proportion_to_their_speed():
    counts = attendance(fp.Buffered(1, [1, 2, 4]), 3, 70, range(50)).sum((0, 1))
    assert stats.chisquare(counts, [2000, 1000, 500]).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fp.Cohort(0), "size"),
        (lambda: fp.Cohort(0.5), "whole number"),
        (lambda: fp.Cohort(4), "at most 3"),
        (lambda: fp.Bernoulli(0), "probability"),
        (lambda: fp.Bernoulli(1.5), "probability"),
        (lambda: fp.Bernoulli(float("nan")), "probability"),
        (lambda: fp.Bernoulli([0.5, 0.5]), "2 entries for 3 clients"),
        (lambda: fp.Trace([1, 0, 1]), "rounds x clients"),
        (lambda: fp.Trace([[0, 2, 1]]), "true and false"),
        (lambda: fp.Trace([[1, 0]]), "2 entries for 3 clients"),
        (lambda: fp.Buffered(4), "at most 3"),
        (lambda: fp.Buffered(1, [1, 0, 1]), "above 0"),
        (lambda: fp.Buffered(1, [1, 1]), "2 entries for 3 clients"),
    ],
)
def test_what_does_not_fit_three_clients_is_refused(build, words):
    with pytest.raises(fp.InputError, match=words):
        build().check(3)
