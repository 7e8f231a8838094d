"""The readers of preference pairs. Each takes its format's required cells in order, and its optional ones by name."""

from lit_llm.data.formats.cells import ABSENT, Cell, Cells, as_list, glimpse
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.messages import Turn, read_text_or_turns, read_turns
from lit_llm.data.formats.prompts import answered, conversation, read_instruction, read_prompt, shared_turns
from lit_llm.data.formats.transcripts import read_transcript
from lit_llm.data.records import Pair, SourceTarget
from lit_llm.data.token_ids import shared_length
from lit_llm.errors import RowError


def read_preference(row: RowContext, prompt: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    if isinstance(prompt.value, dict) and "messages" in prompt.value:  # OpenAI's preference files
        request = prompt.value.copy()
        prompt = Cell(prompt.column, request.pop("messages"))
        if request.get("tools"):
            optional["tools"] = Cell("tools", request.pop("tools"))
        row.left_over(f'"{prompt.column}" key', request)
    return explicit_pair(read_prompt(prompt, optional, row), [chosen, rejected], optional, row)


def read_sharegpt_pair(row: RowContext, conversations: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    prompt = read_turns(conversations, row)
    if not prompt:
        raise RowError(f'"{conversations.column}" is empty; it must hold the messages that both sides answer')
    return explicit_pair(prompt, [chosen, rejected], optional, row)


def read_alpaca_pair(row: RowContext, instruction: Cell, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    prompt, texts = read_instruction(instruction, optional, row)
    return explicit_pair(prompt, [chosen, rejected], optional, row, instruction=texts)


def read_two_outputs(row: RowContext, instruction: Cell, output: Cell, **optional: Cell) -> Pair:
    """LLaMA-Factory's older pairs: Alpaca rows whose output is the better answer and then the worse."""
    answers = as_list(output.value, f'"{output.column}"')
    if len(answers) != 2:
        raise RowError(f'"{output.column}" holds {glimpse(answers)}; write it as [chosen, rejected]')
    return read_alpaca_pair(row, instruction, *(Cell(output.column, answer) for answer in answers), **optional)


def read_implicit_pair(row: RowContext, chosen: Cell, rejected: Cell, **optional: Cell) -> Pair:
    return implicit_pair(read_turns(chosen, row), read_turns(rejected, row), optional, row)


def read_chat_and_rejected(row: RowContext, messages: Cell, rejected: Cell, **optional: Cell) -> Pair:
    """ms-swift: the chosen chat, beside a whole rejected chat or what replaces the turns after its last question."""
    chosen = read_turns(messages, row)
    other = read_text_or_turns(rejected, "assistant", row)
    if other[0].role != "assistant":
        return implicit_pair(chosen, other, optional, row)
    asked = max((number for number, turn in enumerate(chosen, 1) if turn.role == "user"), default=0)
    return Pair(*(conversation(chosen[:asked], rest, optional, row) for rest in (chosen[asked:], other)))


def read_transcripts(row: RowContext, chosen: Cell, rejected: Cell, *, prompt: Cell = ABSENT, **optional: Cell) -> Pair:
    """Anthropic's HH: two whole transcripts or, in some copies of it, their common start and their two ends."""
    return implicit_pair(read_transcript(prompt, chosen), read_transcript(prompt, rejected), optional, row)


def read_text_pair(row: RowContext, chosen: Cell, rejected: Cell) -> Pair:
    """TRL's two plain texts with an implicit prompt. They get no template."""
    length = len(common_words(chosen.text, rejected.text))
    if not length and chosen.text != rejected.text:
        raise RowError("chosen and rejected do not begin with the same words; begin both with the prompt")
    return Pair(*(SourceTarget(side.text[:length], side.text[length:]) for side in (chosen, rejected)))


def common_words(one: str, other: str) -> str:
    """The start that two texts share, without the word in which they part or the space before that word."""
    shared = one[: shared_length(one, other)]
    words = shared[: len(shared) - len(shared.rsplit(maxsplit=1)[-1])] if shared[-1:].strip() else shared
    return words.rstrip() if any(map(str.isspace, shared)) or shared.isascii() else shared


def explicit_pair(
    prompt: list[Turn],
    answers: list[Cell],
    optional: Cells,
    row: RowContext,
    instruction: tuple[str, str] | None = None,
) -> Pair:
    sides = [answered(prompt, answer, row) for answer in answers]
    # A side that repeats the prompt may hold more of the prompt than the prompt's column does.
    prompts = [start for start, _ in sides if start is not prompt] or [prompt]
    if shared_turns(prompts[0], prompts[-1]) < max(map(len, prompts)):
        whole = [start + rest for start, rest in sides]
        return implicit_pair(whole[0], whole[1], optional, row)
    return Pair(*(conversation(prompts[0], rest, optional, row, instruction) for _, rest in sides))


def implicit_pair(chosen: list[Turn], rejected: list[Turn], optional: Cells, row: RowContext) -> Pair:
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
    return Pair(*(conversation(prompt, side[length:], optional, row) for side in (chosen, rejected)))


def _before_answer(turns: list[Turn]) -> list[Turn]:
    return turns[:-1] if turns and turns[-1].role == "assistant" else turns
