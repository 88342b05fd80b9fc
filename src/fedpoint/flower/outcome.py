"""From the server's ledger to the usual result."""

from collections import defaultdict
from functools import partial

import pandas as pd

from fedpoint.engines.simulator.history import COUNTS, ROUND_COLUMNS
from fedpoint.engines.simulator.trial_models import TrainedModels
from fedpoint.flower.faults import REASONS
from fedpoint.flower.roster import named
from fedpoint.flower.rounds import Rounds
from fedpoint.results.result import Execution, Result

_MOST_ROUNDS_LISTED = 10


def conclude(rounds: Rounds, stop: str | None) -> Result:
    job, ledger, server = rounds.job, rounds.ledger, rounds.ledger.server
    blank_tally = job.tally(rounds.model, None, ledger.terms)
    observation, missing = rounds.evaluate(blank_tally)
    last = {name: value for name, value in ledger.history[-1].items() if name not in job.columns}
    history = pd.DataFrame(
        [*ledger.history[:-1], last | observation.figures()],
        columns=[*ROUND_COLUMNS, *job.columns],
        dtype=float,
    ).astype(dict.fromkeys(COUNTS, "int64"))
    history.insert(0, "round", range(len(history)))
    history.insert(0, "trial", 0)
    per_client = pd.DataFrame({"client": range(len(job.sites)), "rows": ledger.rows})
    if job.columns and observation.seen:
        tested = pd.DataFrame.from_dict(observation.per_site(), orient="index")
        per_client = per_client.join(tested).fillna({"test_rows": 0}).astype({"test_rows": "int64"})
    drops = pd.DataFrame(
        [(0, *drop) for drop in ledger.drops], columns=["trial", "round", "client", "reason"]
    )
    models = partial(TrainedModels, rounds.model, rounds.layouts)
    convex = ledger.terms["convex"]
    about = {
        "model": repr(rounds.model) if convex else type(rounds.model).__name__,
        "parameters": ledger.start.shape[1],
        "clients": len(job.sites),
    }
    compilation = "closed-form gradients" if convex else "eager"
    result = Result(
        models=models(server),
        history=history,
        stops=[stop or ("converged" if rounds.converged else "rounds")],
        execution=Execution(
            "flower", 1, compilation, "the sites' machines", "each site trains on its own rows"
        ),
        settings=about | job.settings(),
        drops=drops.astype(dict.fromkeys(("trial", "round", "client"), "int64")),
        per_client=per_client,
        certificates=None if rounds.certificate is None else [rounds.certificate],
        average_models=models(server | {"x": server["average"]}) if "average" in server else None,
        run_id=rounds.run_id,
        notes={"remarks": _remarks(rounds, missing)},
    )
    job.annotate(result, ledger.terms, observation.tally(blank_tally))
    return result


def whose_rows(rounds: Rounds) -> str | None:
    """A sentence, if the run ended on the rows of only some of the sites."""
    sites, rows, membership = rounds.job.sites, rounds.ledger.rows, rounds.ledger.membership
    if not (away := [name for site, name in enumerate(sites) if site not in membership.members]):
        return None
    share = sum(rows[site] for site in membership.members) / sum(rows)
    return (
        f"This is not the pooled fit. After round {membership.since + 1} the model was fitted without "
        f"{', '.join(away)}, to {share:.1%} of the training rows. "
        "When all sites are back, submit the run again, with rounds to spare."
    )


def _remarks(rounds: Rounds, missing: dict[int, str]) -> list[str]:
    sites, remarks = rounds.job.sites, list(filter(None, [whose_rows(rounds)]))
    when = defaultdict(list)
    for round, site, reason in rounds.ledger.drops:
        when[site, reason].append(str(round))
    for (site, reason), numbers in sorted(when.items()):
        more = len(numbers) - _MOST_ROUNDS_LISTED
        listed = ", ".join(numbers[:_MOST_ROUNDS_LISTED]) + f" and {more:,} more" * (more > 0)
        remarks.append(f"Round{'s' * (len(numbers) > 1)} {listed}: {sites[site]} {REASONS[reason]}.")
    if missing:
        remarks.append(f"The last evaluation covers only some of the sites: {named(sites, missing)}.")
        if rounds.strong_convexity and rounds.certificate is None:
            remarks.append(
                "A certificate needs all sites. Submit the run again when they are back to get one."
            )
    return remarks
