"""The example, with rank 1 killed once in the middle of a round and after a save."""

import os
import runpy
import signal
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


def after_step(opt, arguments, options):
    if (opt.rank, opt.steps, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 55, "0"):
        print("killed at step 55", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(after_step)
runpy.run_path(str(Path(__file__).parents[3] / "examples" / "transformer.py"), run_name="__main__")
