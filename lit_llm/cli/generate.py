"""`lit-llm generate`."""

import json
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from jsonargparse import Namespace

from lit_llm import terminal
from lit_llm.cli.flags import FlagParser
from lit_llm.errors import UserError, first_line, require
from lit_llm.export.options import Dtype
from lit_llm.inference.sampling import Sampling

if TYPE_CHECKING:
    import torch

    from lit_llm.inference.chat import ChatSession, Prompter
    from lit_llm.model.loading import ModelSource
    from lit_llm.model.projector import Projector


def generate(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    require(given.max_new_tokens > 0, "--max_new_tokens must be at least 1")
    require(given.seed is None or given.temperature, "--seed needs a --temperature above 0")
    prompt = sys.stdin.read().removesuffix("\n") if given.prompt == "-" else given.prompt
    require(prompt is None or prompt.strip(), "the prompt is empty")
    session = _start(given)
    if prompt is not None:
        _reply(session, prompt)
    elif sys.stdin.isatty():
        _chat_at_terminal(session)
    else:
        for line in sys.stdin:
            _handle_line(session, line.rstrip("\r\n"))


def _parser() -> FlagParser:
    parser = FlagParser("generate", "Answer a prompt with a trained model, or chat.")
    add = parser.add_argument
    add("model", help="an exported model's folder, a run folder, or a hub name")
    prompt = add("prompt", metavar="[prompt]", help="`-` for all of standard input; without it, each line is a turn")
    prompt.required = False  # with nargs="?", argparse would refuse a prompt that follows a flag
    add("--system", help="a system message")
    add("--features", metavar="FILE", help="features for the model's projector: .npy, .pth, safetensors or a folder")
    add("--feature_id", help="which of them, if there are several")
    add("--placeholder", default="<video>", help="their place in the prompt; without it they come first")
    add(
        "--format", choices=("chat", "text"), help="use the chat template, or continue bare text; by default as trained"
    )
    add("--chat_template_kwargs", metavar="JSON", help="variables for the template; by default as trained")
    add("--max_new_tokens", type=int, default=256, help="the most tokens in an answer")
    parser.add_class_arguments(Sampling, as_group=False)
    add("--seed", type=int, help="makes sampling repeatable")
    add("--device", help="such as cpu or cuda:1; by default CUDA if there is one")
    add("--dtype", choices=get_args(Dtype), help="by default float32 on a CPU, and as saved elsewhere")
    add("--trust_remote_code", action="store_true", help="allow code that comes with the model")
    return parser


def _start(given: Namespace) -> "ChatSession":
    location = _model_location(given.model)
    template_kwargs = _template_kwargs(given.chat_template_kwargs)

    import torch

    from lit_llm.inference.chat import ChatSession, Prompter
    from lit_llm.inference.loading import load_model, read_format
    from lit_llm.model.config import max_positions
    from lit_llm.model.loading import ModelSource
    from lit_llm.quiet import quiet_libraries

    quiet_libraries()
    sampling = Sampling(**{field.name: given[field.name] for field in fields(Sampling)})
    device = _device(given.device)
    source = ModelSource(location, trust_remote_code=given.trust_remote_code)
    prompter = Prompter(source.tokenizer, given.format or read_format(location), given.system, template_kwargs)
    projector = _projector(given, source, prompter)
    dtype = given.dtype or ("float32" if device.type == "cpu" else None)
    try:
        model = load_model(location, device, getattr(torch, dtype) if dtype else None, given.trust_remote_code)
    except torch.OutOfMemoryError:
        raise UserError(f"{location} does not fit on {device}; try --dtype bfloat16, or --device cpu") from None
    if given.seed is not None:
        torch.manual_seed(given.seed % 2**64)
    elif given.temperature:
        torch.seed()
    if projector:
        projector.to(device, model.dtype).attach(model, model.get_input_embeddings())
    return ChatSession(model, prompter, sampling, given.max_new_tokens, max_positions(source.config), projector)


def _projector(given: Namespace, source: "ModelSource", prompter: "Prompter") -> "Projector | None":
    from lit_llm.data.features import Features
    from lit_llm.data.placeholder import Placeholder

    if given.features is None:
        require(given.feature_id is None, "--feature_id needs --features")
        return None
    features = Features(given.features)
    projector = source.saved_projector()
    if projector is None:
        raise UserError(f"{source.name} has no projector, so it cannot take features")
    id_ = given.feature_id or (features.ids[0] if len(features.ids) == 1 else None)
    if id_ is None or id_ not in features:
        examples = ", ".join(features.ids[:3])
        raise UserError(f"--feature_id must be one of the ids in {features.name}, such as {examples}")
    width = features[id_].shape[1]
    taken = projector.in_features
    require(width == taken, f'the features of "{id_}" have the width {width}, and the projector takes {taken}')
    prompter.use_features(Placeholder(features, given.placeholder, None, source.tokenizer), id_)
    return projector


def _model_location(name: str) -> str:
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


def _template_kwargs(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        variables = json.loads(text)
        if isinstance(variables, dict):
            return variables
    raise UserError("--chat_template_kwargs takes a JSON object, such as '{\"enable_thinking\": true}'")


def _device(name: str | None) -> "torch.device":
    import torch

    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} cannot be used: {first_line(error)}") from None


def _chat_at_terminal(session: "ChatSession") -> None:
    """The chat goes on after an interrupted answer or a refused prompt."""
    kind = "/reset starts afresh" if session.prompter.template else "Each line is continued on its own"
    terminal.note(f"{kind}. Ctrl-C drops an answer, and Ctrl-D leaves.")
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    with suppress(EOFError):
        while True:
            line = input("> ")
            try:
                _handle_line(session, line)
            except KeyboardInterrupt:
                terminal.note("\nThat turn is dropped")
            except UserError as error:
                terminal.warn(str(error))
    terminal.err.print()


def _handle_line(session: "ChatSession", line: str) -> None:
    if line.strip() == "/reset":
        session.messages.clear()
    elif line.strip():
        _reply(session, line)


def _reply(session: "ChatSession", text: str) -> None:
    require(text == text.encode(errors="replace").decode(), "the prompt is not valid UTF-8")
    cut = session.reply(text, lambda piece: print(terminal.visible(piece), end="", flush=True))
    print(flush=True)
    if cut:
        terminal.note(f"The answer was cut at {cut}")
