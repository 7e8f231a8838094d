"""`lit-llm generate`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from jsonargparse import Namespace

from lit_llm import terminal
from lit_llm.cli.flags import FlagParser
from lit_llm.cli.generating import MODEL_HELP, add_generation_flags, decoding_of, placement_of, prompter_of
from lit_llm.errors import UserError, require
from lit_llm.inference.sampling import Decoding

if TYPE_CHECKING:
    from lit_llm.inference.chat import ChatSession, Prompter
    from lit_llm.model.loading import ModelSource
    from lit_llm.model.projector import Projector


def generate(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    decoding = decoding_of(given)
    prompt = sys.stdin.read().removesuffix("\n") if given.prompt == "-" else given.prompt
    require(prompt is None or prompt.strip(), "the prompt is empty")
    session = _start(given, decoding)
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
    add("model", help=MODEL_HELP)
    prompt = add("prompt", metavar="[prompt]", help="`-` for all of standard input; without it, each line is a turn")
    prompt.required = False  # with nargs="?", argparse would refuse a prompt that follows a flag
    add("--features", metavar="FILE", help="features for the model's projector: .npy, .pth, safetensors or a folder")
    add("--feature_id", help="which of them, if there are several")
    add("--placeholder", default="<video>", help="their place in the prompt; without it they come first")
    add_generation_flags(parser)
    return parser


def _start(given: Namespace, decoding: Decoding) -> "ChatSession":
    from lit_llm.inference.chat import ChatSession
    from lit_llm.inference.trained_model import TrainedModel
    from lit_llm.model.config import max_positions
    from lit_llm.quiet import quiet_libraries

    quiet_libraries()
    placement = placement_of(given)
    trained = TrainedModel.named(given.model, given.trust_remote_code)
    prompter = prompter_of(given, trained)
    projector = _projector(given, trained.source, prompter)
    model = trained.load(placement)
    decoding.seed_sampling()
    if projector:
        projector.to(placement.device, model.dtype).attach(model, model.get_input_embeddings())
    limit = max_positions(trained.source.config)
    return ChatSession(model, prompter, decoding.sampling, decoding.max_new_tokens, limit, projector)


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
