"""The GPUs that a dry run knows, and the rates that it assumes for them."""

from dataclasses import dataclass
from typing import Literal

from lit_llm.errors import UserError

# What computes an operator's FLOPs: a matmul in 16 bits, in TF32 or in fp32, or the flash kernel.
Unit = Literal["half", "tf32", "fp32", "flash"]

# What an H100 is assumed to sustain. No GPU has measured these. Only a measurement may change them.
H100_MATMUL_TFLOPS = 800
H100_FLASH_TFLOPS = 300
H100_TERABYTES_PER_SECOND = 3.0


@dataclass(frozen=True)
class Gpu:
    """A data sheet: memory in GB, dense peak rates in TFLOP/s, and memory bandwidth in TB/s."""

    name: str
    gigabytes: int
    half: float
    tf32: float
    fp32: float
    terabytes_per_second: float

    @property
    def memory(self) -> float:
        return self.gigabytes * 1e9

    def flops_per_second(self, unit: Unit) -> float:
        """The same share of the data sheet's rate as an H100 is assumed to sustain."""
        if unit == "flash":
            return self.half * 1e12 * H100_FLASH_TFLOPS / H100.half
        return getattr(self, unit) * 1e12 * H100_MATMUL_TFLOPS / H100.half

    @property
    def bytes_per_second(self) -> float:
        return self.terabytes_per_second * 1e12 * H100_TERABYTES_PER_SECOND / H100.terabytes_per_second


H100 = Gpu("H100", 80, half=989, tf32=495, fp32=67, terabytes_per_second=3.35)

GPUS = (
    H100,
    Gpu("H100-PCIe", 80, half=756, tf32=378, fp32=51, terabytes_per_second=2.0),
    Gpu("H200", 141, half=989, tf32=495, fp32=67, terabytes_per_second=4.8),
    Gpu("A100", 80, half=312, tf32=156, fp32=19.5, terabytes_per_second=2.039),
    Gpu("A100-40GB", 40, half=312, tf32=156, fp32=19.5, terabytes_per_second=1.555),
    Gpu("L40S", 48, half=362, tf32=183, fp32=91.6, terabytes_per_second=0.864),
    Gpu("A10", 24, half=125, tf32=62.5, fp32=31.2, terabytes_per_second=0.6),
    Gpu("L4", 24, half=121, tf32=60, fp32=30.3, terabytes_per_second=0.3),
    Gpu("RTX4090", 24, half=165.2, tf32=82.6, fp32=82.6, terabytes_per_second=1.008),
    Gpu("RTX3090", 24, half=71, tf32=35.6, fp32=35.6, terabytes_per_second=0.936),
)


def gpu_named(name: str) -> Gpu:
    """Case, spaces and hyphens do not matter."""
    for gpu in GPUS:
        if _letters_and_digits(gpu.name) == _letters_and_digits(name):
            return gpu
    known = ", ".join(f"{gpu.name} ({gpu.gigabytes} GB)" for gpu in GPUS)
    raise UserError(f'--gpu "{name}" is unknown; use one of {known}, or give --device-memory for memory alone')


def nominal_memory(reported: float) -> float:
    """The data sheet's memory of a GPU that reports this much, so that `fit` sizes micro-batches as `check` does.

    An 80 GB H100 reports about 85 GB, since it has 80 GiB.
    """
    sizes = [gpu.memory for gpu in GPUS if 0.98 <= reported / gpu.memory <= 1.08]
    return max(sizes, default=reported)


def _letters_and_digits(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
