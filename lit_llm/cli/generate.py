"""`lit-llm generate`."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from lit_llm import terminal
from lit_llm.errors import UserError, first_line, require
from lit_llm.export.options import Dtype

if TYPE_CHECKING:
    import torch

    from lit_llm.inference.chat import ChatSession, Prompter
    from lit_llm.model.loading import ModelSource
    from lit_llm.model.projector import Projector


def generate(arguments: list[str]) -> None:
    given = _parser().parse_intermixed_args(arguments)
    require(given.max_new_tokens > 0, "--max_new_tokens must be at least 1")
    require(given.seed is None or given.temperature, "--seed needs a --temperature above 0")
    prompt = sys.stdin.read().removesuffix("\n") if given.prompt == "-" else given.prompt
    require(prompt is None or prompt.strip(), "the prompt is empty")
    conversation = _start(given)
    if prompt is not None:
        _reply(conversation, prompt)
    elif sys.stdin.isatty():
        _converse(conversation)
    else:
        for line in sys.stdin:
            _take(conversation, line.rstrip("\r\n"))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lit-llm generate", description="Answer a prompt with a trained model, or chat.")
    add = parser.add_argument
    add("model", help="an exported model's folder, a run folder, or a hub name")
    add("prompt", nargs="?", help="`-` for all of standard input; with none, each line is a turn of a chat")
    add("--system", help="a system message")
    add("--features", metavar="FILE", help="features for the model's projector: .npy, .pth, safetensors or a folder")
    add("--feature_id", help="which of them, if there are several")
    add("--placeholder", default="<video>", help="their place in the prompt; without it they come first")
    add("--format", choices=("chat", "text"), help="use the chat template, or continue bare text; default: as trained")
    add("--chat_template_kwargs", metavar="JSON", help="variables for the template; default: as trained")
    add("--max_new_tokens", type=int, default=256, help="cut each answer there (default: 256)")
    add("--temperature", type=float, default=0.0, help="above 0, sample (default: 0, the likeliest token)")
    add("--top_p", type=float, help="sample from the likeliest tokens that together have this probability")
    add("--top_k", type=int, help="sample from so many of the likeliest tokens")
    add("--min_p", type=float, help="sample from tokens with this share of the likeliest one's probability")
    add("--repetition_penalty", type=float, help="above 1, avoid tokens that have occurred; default: the model's")
    add("--seed", type=int, help="makes sampling repeatable")
    add("--device", help="such as cpu or cuda:1; default: CUDA if there is one")
    add("--dtype", choices=get_args(Dtype), help="default: float32 on a CPU, and as saved elsewhere")
    add("--trust_remote_code", action="store_true", help="allow code that comes with the model")
    return parser


def _start(given: argparse.Namespace) -> "ChatSession":
    location, variables = _model_source(given.model), _variables(given.chat_template_kwargs)

    import torch

    from lit_llm.inference.chat import ChatSession, Prompter
    from lit_llm.inference.generation import Sampling
    from lit_llm.inference.loading import load_model, read_format
    from lit_llm.model.config import max_positions
    from lit_llm.model.loading import ModelSource
    from lit_llm.quiet import quiet_libraries

    quiet_libraries()
    sampling = Sampling(**{field.name: getattr(given, field.name) for field in fields(Sampling)})
    device = _device(given.device)
    source = ModelSource(location, trust_remote_code=given.trust_remote_code)
    prompter = Prompter(source.tokenizer, given.format or read_format(location), given.system, variables)
    projector = _projector(given, source, prompter)
    dtype = given.dtype or ("float32" if device.type == "cpu" else None)
    try:
        model = load_model(location, device, getattr(torch, dtype) if dtype else None, given.trust_remote_code)
    except torch.OutOfMemoryError:
        raise UserError(f"{location} does not fit on {device}; try --dtype bfloat16, or --device cpu") from None
    if given.temperature:
        torch.seed() if given.seed is None else torch.manual_seed(given.seed % 2**64)
    if projector:
        projector.to(device, model.dtype).attach(model, model.get_input_embeddings())
    return ChatSession(model, prompter, sampling, given.max_new_tokens, max_positions(source.config), projector)


def _projector(given: argparse.Namespace, source: "ModelSource", prompter: "Prompter") -> "Projector | None":
    from lit_llm.data.features import Features
    from lit_llm.data.placeholder import Placeholder

    if given.features is None:
        require(given.feature_id is None, "--feature_id needs --features")
        return None
    features, projector = Features(given.features), source.saved_projector()
    if projector is None:
        raise UserError(f"{source.name} has no projector, so it cannot take features")
    id_ = given.feature_id or (features.ids[0] if len(features.ids) == 1 else None)
    if id_ is None or id_ not in features:
        raise UserError(
            f"--feature_id must be one of the ids in {features.name}, such as {', '.join(features.ids[:3])}"
        )
    width, taken = features[id_].shape[1], projector.in_features
    require(width == taken, f'the features of "{id_}" have the width {width}, and the projector takes {taken}')
    prompter.show(Placeholder(features, given.placeholder, None, source.tokenizer), id_)
    return projector


def _model_source(name: str) -> str:
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    if (path / "model" / "config.json").is_file():
        return str(path / "model")
    advice = "write one with `lit-llm export CHECKPOINT FOLDER`"
    require(not (path / "checkpoints").is_dir(), f"the run in {name} has no model/; {advice}")
    if (path.parent / "model" / "config.json").is_file():
        advice = f"use {path.parent / 'model'}"
    require(not (path / "adapter_config.json").is_file(), f"{name} holds an adapter, not a merged model; {advice}")
    require(not path.is_file() and path.suffix != ".ckpt", f"{name} is not a model's folder; {advice}")
    return name


def _variables(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    raise UserError("--chat_template_kwargs takes a JSON object, such as '{\"enable_thinking\": true}'")


def _device(name: str | None) -> "torch.device":
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} cannot be used: {first_line(error)}") from None


def _converse(conversation: "ChatSession") -> None:
    """A chat at a terminal, which outlives an interrupted answer and a prompt that is refused."""
    kind = "/reset starts afresh" if conversation.prompter.template else "Each line is continued on its own"
    terminal.note(f"{kind}. Ctrl-C drops an answer, and Ctrl-D leaves.")
    for line in _typed_lines():
        try:
            _take(conversation, line)
        except KeyboardInterrupt:
            terminal.note("\nThat turn is dropped")
        except UserError as error:
            terminal.warn(str(error))


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            yield input("> ")
    terminal.err.print()


def _take(conversation: "ChatSession", line: str) -> None:
    if line.strip() == "/reset":
        conversation.reset()
    elif line.strip():
        _reply(conversation, line)


def _reply(conversation: "ChatSession", text: str) -> None:
    require(text == text.encode(errors="replace").decode(), "the prompt is not valid UTF-8")
    cut = conversation.reply(text, lambda piece: print(terminal.visible(piece), end="", flush=True))
    print(flush=True)
    if cut:
        terminal.note(f"The answer was cut at {cut}")
