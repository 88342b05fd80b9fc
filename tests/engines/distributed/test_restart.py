"""The example under torchrun, with and without a crash."""

import math

import torch
from engines.distributed.processes import HERE, torchrun
from safetensors.torch import load_file


def test_a_killed_rank_resumes_and_ends_with_the_same_weights(tmp_path):
    options = "--steps=70", "--width=8", "--save-every=20", "--checkpoint"
    straight = torchrun(2, HERE.parents[2] / "examples" / "transformer.py", *options, tmp_path / "straight")
    resumed = torchrun(2, HERE / "killed_example.py", *options, tmp_path / "resumed", restarts=1)
    assert resumed.count("killed at step 55") == resumed.count("step 40:") == resumed.count("step 60:") == 1
    assert float(straight.partition("validation loss")[2].split()[0]) < math.log(256) - 0.5
    for rank in range(2):
        # The fourth save is the one after the last step.
        first, second = (
            load_file(tmp_path / run / f"rank-{rank}-a" / "checkpoint.safetensors")
            for run in ("straight", "resumed")
        )
        assert len(first) > 50
        assert all(torch.equal(first[name], second[name]) for name in first if name != "label")
