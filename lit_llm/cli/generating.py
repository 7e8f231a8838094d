"""The flags that `generate`, `predict` and `evaluate` share. Torch is imported late, so that `--help` is quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any, get_args

from jsonargparse import Namespace

from lit_llm.cli.flags import FlagParser
from lit_llm.errors import UserError, first_line, is_out_of_memory, require
from lit_llm.export.options import Dtype
from lit_llm.inference.sampling import Decoding, Sampling

if TYPE_CHECKING:
    from lit_llm.inference.chat import Prompter
    from lit_llm.inference.trained_model import Placement, TrainedModel

MODEL_HELP = "a run folder, an export, an adapter folder or a hub name"


def add_generation_flags(parser: FlagParser, in_batches: bool = False) -> None:
    add = parser.add_argument
    add("--system", help="a system message; by default the run's system prompt")
    add(
        "--format", choices=("chat", "text"), help="use the chat template, or continue bare text; by default as trained"
    )
    add("--chat_template_kwargs", metavar="JSON", help="variables for the template; by default as trained")
    add("--max_new_tokens", type=int, default=256, help="the most tokens in an answer")
    if in_batches:
        add("--batch_size", type=int, default=Decoding.batch_size, help="the most rows to answer at once")
    parser.add_class_arguments(Sampling, as_group=False)
    add("--seed", type=int, help="makes sampling repeatable")
    add("--device", help="such as cpu or cuda:1; by default CUDA if there is one")
    add("--dtype", choices=get_args(Dtype), help="by default float32 on a CPU, and as saved elsewhere")
    add("--trust_remote_code", action="store_true", help="allow code that comes with the model")


def decoding_of(given: Namespace) -> Decoding:
    batch_size = given.get("batch_size", 1)
    require(given.max_new_tokens > 0, "--max_new_tokens must be at least 1")
    require(batch_size > 0, "--batch_size must be at least 1")
    require(given.seed is None or given.temperature, "--seed needs a --temperature above 0")
    sampling = Sampling(**{field.name: given[field.name] for field in fields(Sampling)})
    return Decoding(given.max_new_tokens, sampling, batch_size, given.seed)


def placement_of(given: Namespace) -> "Placement":
    import torch

    from lit_llm.inference.trained_model import Placement

    try:
        device = torch.empty(0, device=given.device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {given.device} cannot be used: {first_line(error)}") from None
    dtype = given.dtype or ("float32" if device.type == "cpu" else None)
    return Placement(device, getattr(torch, dtype) if dtype else None)


def prompter_of(given: Namespace, trained: "TrainedModel") -> "Prompter":
    """Prompts as in training, except where a flag says otherwise."""
    from lit_llm.inference.chat import Prompter

    tokenizer = trained.source.tokenizer  # which says so if there is no such model
    prompt_format = given.format or trained.prompt_format
    system = given.system
    if system is None and trained.run and prompt_format != "text":
        system = trained.run.system_prompt
    return Prompter(tokenizer, prompt_format, system or None, template_kwargs_of(given))


def template_kwargs_of(given: Namespace) -> dict[str, Any] | None:
    if given.chat_template_kwargs is None:
        return None
    with suppress(ValueError):
        variables = json.loads(given.chat_template_kwargs)
        if isinstance(variables, dict):
            return variables
    raise UserError("--chat_template_kwargs takes a JSON object, such as '{\"enable_thinking\": true}'")


@contextmanager
def advising_smaller_batches(decoding: Decoding) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(f"memory ran out; try a --batch_size below {decoding.batch_size}") from error
        raise
