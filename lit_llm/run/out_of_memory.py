"""What becomes of an error in mid-run."""

from collections.abc import Iterator
from contextlib import contextmanager

from lit_llm.errors import UserError, first_line, is_out_of_memory
from lit_llm.run.config import RunConfig
from lit_llm.run.dry_run import DryRun
from lit_llm.run.failure import FailureWatch
from lit_llm.tuning import Rotation


@contextmanager
def guarded(config: RunConfig, watch: FailureWatch) -> Iterator[None]:
    try:
        with _advising(config):
            yield
    except Exception as error:
        watch.fail(error)
        raise
    finally:
        watch.close()


@contextmanager
def _advising(config: RunConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        lines = [f"out of memory ({first_line(error)[:200]}). To take less:"]
        lines += [f"  - {change}" for change in _ways_to_take_less(config)]
        lines.append("`lit-llm check` estimates the memory of a config. Any checkpoint that was saved is whole.")
        raise UserError("\n".join(lines)) from error


def _ways_to_take_less(config: RunConfig) -> Iterator[str]:
    """The changes that leave the result as it is come first."""
    data = config.data
    tuning = config.model.tuning
    tokens = data.batch_spec.token_budget if data.batch_spec else data.micro_batch_tokens
    longest = data.prepared.largest("longest")
    if tokens is None or tokens > longest:
        yield "lower data.micro_batch_tokens" + (f", which is {tokens:,}" if tokens else "")
    if config.model.gradient_checkpointing != 1:
        yield "set model.gradient_checkpointing to true"
    if DryRun(config).backend.shards:
        yield "add devices, or offload to the CPU"
    elif not isinstance(tuning, Rotation):
        strategies = "fsdp" if tuning.quantizes else "fsdp or zero3"
        yield f"shard the model over several devices, with trainer.strategy {strategies}"
    if isinstance(tuning, Rotation):
        quantise = "" if tuning.quantizes else ", or set its quantize_inactive"
        yield f"lower Rotation's max_active_params{quantise}"
    elif not tuning.freezes_base:
        yield "train fewer weights at a time, with model.tuning LoRA or Rotation"
    elif not tuning.quantizes:
        yield "quantise the frozen base, with LoRA's quantize: int4"
    for frozen in config.model.frozen_models:
        if frozen.quantize_setting and not frozen.tuning.quantizes:
            yield f"quantise the {frozen.role}, with model.{frozen.quantize_setting}: int8 or int4"
    yield f"lower data.max_length, and data.micro_batch_tokens with it; the longest sequence has {longest:,} tokens"
