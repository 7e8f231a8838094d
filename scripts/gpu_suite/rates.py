"""Measures the rates that a forecast assumes: `python -m gpu_suite.rates DEVICE ANSWER`."""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
from benchmarks import varlen
from benchmarks.jobs import Figures, now, write_json

BF16 = torch.bfloat16


def seconds_per_call(work: Callable[[], object], device: str, calls: int) -> float:
    for _ in range(3):
        work()
    start = now(device)
    for _ in range(calls):
        work()
    return (now(device) - start) / calls


def product_tflops(device: str, shape: tuple[int, int, int], calls: int) -> float:
    rows, inner, columns = shape
    inputs = torch.randn(rows, inner, dtype=BF16, device=device)  # zeros would run faster than real data
    weight = torch.randn(columns, inner, dtype=BF16, device=device)
    seconds = seconds_per_call(lambda: inputs @ weight.T, device, calls)
    return 2 * rows * inner * columns / seconds / 1e12


def attention_tflops(device: str, length: int, sequences: int) -> float:
    """Causal, with SmolLM3-3B's heads. The forward pass has two matmuls for each pair, and the backward pass five."""
    heads = 16
    width = 128
    tokens = length * sequences
    query = torch.randn(tokens, heads, width, dtype=BF16, device=device, requires_grad=True)
    key = torch.randn(tokens, heads // 4, width, dtype=BF16, device=device, requires_grad=True)
    value = torch.randn_like(key, requires_grad=True)
    output_gradient = torch.randn_like(query)
    boundaries = torch.arange(0, tokens + 1, length, dtype=torch.int32, device=device)
    kernel = varlen.flash if device == "cuda" else varlen.sequence_by_sequence

    def forward_and_backward() -> None:
        output = kernel(query, key, value, boundaries, length, scale=width**-0.5)
        torch.autograd.grad(output, (query, key, value), output_gradient)

    pairs = sequences * length * (length + 1) // 2
    return 7 * 2 * pairs * heads * width / seconds_per_call(forward_and_backward, device, calls=20) / 1e12


def copy_terabytes_per_second(device: str, size: int) -> float:
    """Bytes read and bytes written both count."""
    source = torch.randn(size, dtype=BF16, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds_per_call(lambda: target.copy_(source), device, calls=20) / 1e12


def measure(device: str) -> Figures:
    def scaled(size: int) -> int:
        return size if device == "cuda" else size // 128

    square = (scaled(8192), scaled(8192), scaled(8192))
    mlp = (scaled(4800), scaled(2048), scaled(11008))
    one = torch.ones(1, device=device)
    return {
        "product_tflops": product_tflops(device, square, calls=10),
        "sustained_product_tflops": product_tflops(device, square, calls=2000),  # long enough to meet a power limit
        "mlp_product_tflops": product_tflops(device, mlp, calls=50),
        "attention_tflops": attention_tflops(device, length=scaled(900), sequences=16),
        "long_attention_tflops": attention_tflops(device, length=scaled(8192), sequences=2),
        "terabytes_per_second": copy_terabytes_per_second(device, scaled(32_768) ** 2),
        "launch_microseconds": 1e6 * seconds_per_call(one.neg_, device, calls=5000),
    }


if __name__ == "__main__":
    write_json(Path(sys.argv[2]), measure(sys.argv[1]))
