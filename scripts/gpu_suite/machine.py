"""Prints what the figures were measured on, as JSON: `python -m gpu_suite.machine DEVICE`."""

import json
import platform
import sys
from importlib.metadata import distributions

import torch
from benchmarks.jobs import CORES, Figures

PACKAGES = {"torch", "transformers", "lightning", "peft", "trl", "triton", "liger_kernel", "flash_attn"}


def describe(device: str) -> Figures:
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here. --rehearse tries the pieces on a CPU.")
    # In reverse, so that the first of two copies on the import path is the one that counts.
    installed = {one.name.replace("-", "_"): one.version for one in reversed(list(distributions()))}
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "cores": CORES,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


if __name__ == "__main__":
    print(json.dumps(describe(sys.argv[1])))
