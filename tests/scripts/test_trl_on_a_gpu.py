"""TRL gets its best settings on a GPU, and attention that keeps its padding-free sequences apart."""

import pytest
import torch
from benchmarks import varlen
from benchmarks.trl_sweep import sweep
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import tiny

BOUNDARIES = [0, 5, 6, 40, 40, 40]  # TRL ends the list with empty sequences


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 16), st.integers(1, 64), st.integers(1, 64), st.floats(0.5, 2))
def test_the_sweep_finds_the_fastest_settings_that_fit(most_rows, most_checkpointed_rows, ideal_rows, recomputation):
    def trial(batch, checkpointing):
        if batch > (most_checkpointed_rows if checkpointing else most_rows):
            return None
        return {"seconds_per_step": (batch / ideal_rows + ideal_rows / batch) * (recomputation if checkpointing else 1)}

    *earlier, last = sweep(64, trial)

    every = [trial(batch, checkpointing) for batch in (1, 2, 4, 8, 16, 32, 64) for checkpointing in (False, True)]
    assert last["seconds_per_step"] == min(figures["seconds_per_step"] for figures in every if figures)
    assert last["sweep_finished"]
    assert earlier and not any(figures["sweep_finished"] for figures in earlier)


def test_a_sweep_in_which_nothing_fits_says_so():
    with pytest.raises(MemoryError, match="not even one row"):
        list(sweep(64, lambda batch, checkpointing: None))


def test_a_padding_free_row_gives_the_logits_of_its_sequences_alone():
    model = tiny.model()
    sequences = torch.randint(10, (40,), generator=torch.Generator().manual_seed(0)).split([5, 1, 34])
    expected = torch.cat([model(sequence[None]).logits for sequence in sequences], dim=1)
    model.set_attn_implementation(varlen.NAME)

    logits = model(
        torch.cat(sequences)[None],
        position_ids=torch.cat([torch.arange(len(sequence)) for sequence in sequences])[None],
        cu_seq_lens_q=torch.tensor(BOUNDARIES),
        max_length_q=34,
        use_cache=False,
    ).logits

    torch.testing.assert_close(logits, expected)


def output_and_gradients(kernel, device, dtype):
    draw = torch.Generator().manual_seed(0)
    drawn = [torch.randn(40, heads, 64, generator=draw).bfloat16().to(device, dtype) for heads in (4, 2, 2, 4)]
    *states, output_gradient = drawn
    states = [one.requires_grad_() for one in states]
    output = kernel(*states, torch.tensor(BOUNDARIES, dtype=torch.int32, device=device), 34, 0.1)
    return [output, *torch.autograd.grad(output, states, output_gradient)]


def test_this_torch_takes_the_flash_kernel_s_arguments_and_has_its_gradient():
    tensors = output_and_gradients(varlen.flash, "meta", torch.bfloat16)

    assert [tensor.shape for tensor in tensors] == [(40, heads, 64) for heads in (4, 4, 2, 2)]


@pytest.mark.gpu
def test_the_flash_kernel_keeps_the_sequences_apart():
    actual = output_and_gradients(varlen.flash, "cuda", torch.bfloat16)

    expected = output_and_gradients(varlen.sequence_by_sequence, "cpu", torch.float32)
    for one, other in zip(actual, expected, strict=True):
        assert (one.cpu() - other).norm() < 0.01 * other.norm()
