"""Puts a SLURM job back in its queue."""

import os
import subprocess

from lit_llm import terminal
from lit_llm.errors import first_line


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    terminal.note(f"Requeueing SLURM job {job}, which will resume by itself")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        terminal.warn(f"the job could not be requeued, so submit it again with --ckpt_path last: {first_line(error)}")
