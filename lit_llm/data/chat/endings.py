"""How a template ends an assistant's turn, found by comparing a chat's last answer with an earlier answer."""

from dataclasses import dataclass

from lit_llm.data.chat.probes import ANSWER, ARGUMENT, CALL, FOLLOW_UP, QUESTION, RESULT, TOOLS
from lit_llm.data.chat.rendering import Renderer
from lit_llm.data.token_ids import added_tokens, any_of, shared_length
from lit_llm.errors import RowError

NO_STOP_TOKEN = "the template's end of turn is not a single token, so generation cannot stop on it"
EOS_ADDED = "the template does not end an answer, so EOS is added after each"


@dataclass(frozen=True)
class Ending:
    """What a template writes after a chat's last answer: `closing`, which is in the loss mask, then `trailer`."""

    closing: str
    trailer: str
    stop: str | None  # the token at which generation should stop
    missing: str = ""  # the end of the turn where the template writes none, to go in place of the trailer
    notes: tuple[str, ...] = ()


def answer_ending(render: Renderer) -> Ending:
    chat = [QUESTION, ANSWER]
    text = render.probe(chat)
    if ANSWER["content"] not in text:
        render(chat)  # If the template refuses, its own words say why.
        raise RowError("the chat template does not write the assistant's answers; set another chat_template")
    last = text.rpartition(ANSWER["content"])[2]
    between = render.probe([*chat, FOLLOW_UP], prompt=True).rpartition(ANSWER["content"])[2]
    between = between.partition(FOLLOW_UP["content"])[0]
    control = any_of(added_tokens(render.tokenizer))

    tokens = list(control.finditer(last))
    if tokens:
        # A turn may close with several tokens. The closing excludes tokens that only end a chat, such as a final
        # EOS, and the next turn's header, which a template that ignores `add_generation_prompt` may write.
        always_prompts = text == render.probe(chat, prompt=True)
        shared = [token for token in tokens if between.startswith(last[: token.end()])]
        stop = shared[-1] if shared and not always_prompts else tokens[0]
        return Ending(last[: stop.end()], last[stop.end() :], stop[0])
    closing = last.rstrip()
    if closing:
        return Ending(closing, last[len(closing) :], None, notes=(NO_STOP_TOKEN,))
    header = control.search(between)
    if header:  # the model ends its turn by opening the next, as GLM does
        return Ending("", last, header[0], missing=between[: header.end()])
    eos = render.tokenizer.eos_token
    if eos:
        return Ending("", last, eos, missing=eos, notes=(EOS_ADDED,))
    raise RowError("the chat template does not end an answer, and the tokenizer has no EOS token; set eos_token")


def call_ending(render: Renderer, usual: Ending) -> Ending:
    """The ending of a turn that calls a tool, which may have a stop token of its own."""
    text = render.probe([QUESTION, CALL], TOOLS)
    if ARGUMENT not in text or usual.notes:
        return usual
    last = text.rpartition(ARGUMENT)[2].removesuffix(usual.trailer)
    control = any_of(added_tokens(render.tokenizer))
    if usual.missing:
        continued = render.probe([QUESTION, CALL, RESULT], TOOLS, prompt=True).rpartition(ARGUMENT)[2]
        between = continued[shared_length(last, continued) :].partition(RESULT["content"])[0]
        header = control.search(between)
        return Ending("", usual.trailer, header[0], missing=between[: header.end()]) if header else usual
    tokens = control.findall(last)
    return Ending(tokens[-1], usual.trailer, tokens[-1]) if tokens and last.endswith(tokens[-1]) else usual
