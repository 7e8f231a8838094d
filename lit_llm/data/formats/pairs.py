"""The readers of preference pairs. Each takes its format's required cells in order, and its optional ones by name."""

import re
from typing import Any

from lit_llm.data.formats.cells import ABSENT, Cell, Cells, glimpse
from lit_llm.data.formats.messages import Roles, Turn, read_turns, say
from lit_llm.data.formats.prompts import answered, conversation, read_instruction, read_prompt, shared_turns
from lit_llm.data.records import Pair
from lit_llm.errors import RowError

_OPENING = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


def read_preference(roles: Roles, prompt: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    request = prompt.value
    if isinstance(request, dict) and "messages" in request:  # OpenAI's preference files
        prompt = Cell(prompt.column, request["messages"])
        if request.get("tools"):
            optional["tools"] = Cell("tools", request["tools"])
    return _explicit_pair(read_prompt(prompt, optional, roles), [chosen, rejected], roles, optional)


def read_sharegpt_pair(roles: Roles, conversations: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    prompt = read_turns(conversations, roles)
    if not prompt:
        raise RowError(f'"{conversations.column}" is empty; it must hold the messages that both sides answer')
    return _explicit_pair(prompt, [chosen, rejected], roles, optional)


def read_alpaca_pair(roles: Roles, instruction: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    prompt, texts = read_instruction(instruction, optional, roles)
    return _explicit_pair(prompt, [chosen, rejected], roles, optional, instruction=texts)


def read_implicit_pair(roles: Roles, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    return _implicit_pair(read_turns(chosen, roles), read_turns(rejected, roles), optional)


def read_transcripts(roles: Roles, chosen: Cell, rejected: Cell, *, prompt: Cell = ABSENT, **optional: Cell) -> Pair:
    """Anthropic's HH: two whole transcripts or, in some copies of it, their common start and their two ends."""
    return _implicit_pair(_read_transcript(prompt, chosen), _read_transcript(prompt, rejected), optional)


def is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENING.match(value)) and "Assistant" in _SPEAKER.findall(value)


def _read_transcript(prompt: Cell, side: Cell) -> list[Turn]:
    text = side.text if _OPENING.match(side.text) else prompt.text + side.text
    if not text.strip():
        return []
    if not _OPENING.match(text):
        raise RowError(f'"{side.column}" holds {glimpse(text)}; a transcript must begin with "Human:"')
    _, *pieces = _SPEAKER.split(text)
    speeches = zip(pieces[::2], pieces[1::2], strict=True)
    return [say("user" if speaker == "Human" else "assistant", words) for speaker, words in speeches]


def _explicit_pair(
    prompt: list[Turn], answers: list[Cell], roles: Roles, optional: Cells, instruction: tuple[str, str] | None = None
) -> Pair:
    sides = [answered(prompt, answer, roles) for answer in answers]
    # A side that repeats the prompt may hold more of the prompt than the prompt's column does.
    prompts = [start for start, _ in sides if start is not prompt] or [prompt]
    if shared_turns(prompts[0], prompts[-1]) < max(map(len, prompts)):
        whole = [start + rest for start, rest in sides]
        return _implicit_pair(whole[0], whole[1], optional)
    return Pair(*(conversation(prompts[0], rest, optional, instruction) for _, rest in sides))


def _implicit_pair(chosen: list[Turn], rejected: list[Turn], optional: Cells) -> Pair:
    """The prompt is what the sides have in common, short of either's last answer. An empty side has no answer."""
    if not chosen:
        chosen = _before_answer(rejected)
    elif not rejected:
        rejected = _before_answer(chosen)
    length = shared_turns(_before_answer(chosen), _before_answer(rejected))
    prompt = chosen[:length]
    if chosen and not any(turn.role == "user" for turn in prompt):
        raise RowError(
            "chosen and rejected do not begin with the same user message; "
            "begin both with the prompt, or name its column with columns: {prompt: COLUMN}"
        )
    return Pair(*(conversation(prompt, side[length:], optional) for side in (chosen, rejected)))


def _before_answer(turns: list[Turn]) -> list[Turn]:
    return turns[:-1] if turns and turns[-1].role == "assistant" else turns
