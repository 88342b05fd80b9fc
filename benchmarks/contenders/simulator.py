"""fedpoint, with its default execution."""

import tempfile

import fedpoint as fp
from benchmarks.job import Job, Outcome

_PASSED_ON = ("participation", "uplink", "downlink", "noise", "trials", "device", "precision", "eval_every")


def run(job: Job, rounds: int) -> Outcome:
    options = {name: value for name in _PASSED_ON if (value := getattr(job, name)) is not None}
    with tempfile.TemporaryDirectory() as folder:
        result = fp.simulate(
            job.model,
            job.clients,
            job.method,
            rounds=rounds,
            test=job.test if job.eval_every else None,
            checkpoint=folder if job.checkpoint else None,
            compile=job.compile,
            progress=False,
            **options,
        )
    if result.stopped != "rounds":
        raise RuntimeError(f"The run {result.stopped}.")
    seconds = result.history.query("trial == 0 and round > 0")["seconds"]
    how = result.execution
    return Outcome(result.model, seconds.tolist(), f"{how.mode}, chunk {how.chunk}, {how.compilation}")
