"""The table of formats: the columns of each, the names that they go by, and the function that reads them."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from lit_llm.data.formats import open_assistant, pairs, ranked, supervised, transcripts
from lit_llm.data.formats.cells import Cell, as_structure, fold
from lit_llm.data.formats.context import Roles, RowContext
from lit_llm.data.formats.messages import find_messages, read_turns, role_of
from lit_llm.data.formats.prompts import TEMPLATE_VARIABLES
from lit_llm.data.records import Record
from lit_llm.errors import RowError

Slots = Mapping[str, tuple[str, ...]]
Values = Mapping[str, Any]


def _always(values: Values, roles: Roles) -> bool:
    return True


@dataclass(frozen=True)
class Layout:
    """One way in which a format's columns are named.

    Attributes:
        name: The format.
        read: Takes the row's context, the required cells in order and the optional ones by name.
        required: The format's own name for each column, and the folded names that are taken for it.
        optional: Likewise, for the columns that a row may lack.
        suits: Where names do not tell formats apart: whether a row's values, by the format's names, look like it.
        together: Optional columns without which these names are not taken for this format.
        is_fallback: It is detected only where no other layout fits, so it takes no file away from another.
        is_correction: It takes files that the first release read as another format.
        stands_alone: It is detected only where the rows have no other column.
        links: For rows that refer to each other. Given all rows, it makes a function that completes a row.
    """

    name: str
    read: Callable[..., Record]
    required: Slots
    optional: Slots = field(default_factory=dict)
    suits: Callable[[Values, Roles], bool] = _always
    together: tuple[str, ...] = ()
    _: KW_ONLY
    is_fallback: bool = False
    is_correction: bool = False
    stands_alone: bool = False
    links: Callable[[Iterable[Values]], Callable[[Values], dict[str, Any]]] | None = None

    @property
    def slots(self) -> Slots:
        return {**self.required, **self.optional}

    @property
    def uses_template(self) -> bool:
        return self.name not in ("text", "pretraining", "source_target", "segments", "tokens", "text_pairs")


def as_released(layouts: Iterable[Layout]) -> list[Layout]:
    """The layouts without what would make them read a file otherwise than the first release did."""

    def released(slots: Slots) -> Slots:
        kept = {slot: tuple(name for name in names if name not in LATER_NAMES) for slot, names in slots.items()}
        return {slot: names for slot, names in kept.items() if names}

    return [replace(layout, optional=released(layout.optional)) for layout in layouts if not layout.is_correction]


def _has_from_keys(values: Values, roles: Roles) -> bool:
    messages = find_messages(values["conversations"], roles) or []
    return any(isinstance(message, dict) and "from" in map(fold, message) for message in messages)


def _is_no_transcript(values: Values, roles: Roles) -> bool:
    return not transcripts.is_glaive(values["messages"])


def _is_glaive(values: Values, roles: Roles) -> bool:
    return transcripts.is_glaive(values["chat"])


def _is_list(values: Values, roles: Roles) -> bool:
    value = values["messages"]
    return isinstance(value, list) or bool(find_messages(value, roles))


def _is_lone_answer(values: Values, roles: Roles) -> bool:
    with suppress(RowError):
        return supervised.is_lone_answer(read_turns(Cell("", values["messages"]), RowContext(roles=roles)))
    return False


def _is_tree(values: Values, roles: Roles) -> bool:
    return open_assistant.is_tree(_decoded(values["prompt"]))


def _are_texts(values: Values, roles: Roles) -> bool:
    names = ("source", "target", "instruction", "output")
    return all(find_messages(values.get(name), roles) is None for name in names)


def _are_transcripts(values: Values, roles: Roles) -> bool:
    return transcripts.is_transcript(values["chosen"]) or transcripts.is_transcript(values.get("prompt"))


def _are_messages(values: Values, roles: Roles) -> bool:
    return bool(find_messages(values["chosen"], roles))


def _are_answers_alone(values: Values, roles: Roles) -> bool:
    """UltraFeedback's sides are whole conversations, and its `messages` is a copy of one, not their prompt."""
    messages = find_messages(values["chosen"], roles)
    return not messages or role_of(messages[0], roles) not in ("system", "developer", "user")


def _begin_alike(values: Values, roles: Roles) -> bool:
    sides = values["chosen"], values["rejected"]
    return all(isinstance(side, str) for side in sides) and bool(pairs.common_words(*sides))


def _has_two_outputs(values: Values, roles: Roles) -> bool:
    return isinstance(values["output"], list) and len(values["output"]) == 2


def _has_candidates(values: Values, roles: Roles) -> bool:
    return ranked.has_candidates(_decoded(values["messages"]))


def _are_objects(values: Values, roles: Roles) -> bool:
    answers = _decoded(values["answers"])
    return isinstance(answers, list) and all(isinstance(item, dict) for item in answers)


def _decoded(value: Any) -> Any:
    """The list or object that a table's cell spells, or else the cell as it is."""
    with suppress(RowError):
        return as_structure(value, "")
    return value


def _own(*names: str) -> Slots:
    """Columns that go by no other name."""
    return {name: (name,) for name in names}


CHAT = ("messages", "conversations", "conversation", "chat")
PROMPT = ("prompt", "question", "query", "problem", "instruction", "input", "user", "human")
ANSWER = ("completion", "response", "answer", "output", "solution", "reply", "assistant")
SIDES = {
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "dispreferred", "non_preferred_output"),
}
_OTHER_CHATS = ("contents", "thread", "dialog", "dialogue", "turns", "data")
_OTHER_PROMPTS = (*PROMPT, "article", "message_1")
_OTHER_ANSWERS = ("generation", "generated_solution", "summary", "revision", "message_2")
_OTHER_SIDES = {"chosen": ("chosen_messages", "response_j"), "rejected": ("rejected_messages", "response_k")}
_REJECTED = {"rejected": (*SIDES["rejected"], "rejected_messages")}
_QUESTION = ("question", "query")

_SYSTEM_INSTRUCTION = ("system_instruction", "systeminstruction")
_TOOL_CONFIG = ("toolconfig", "tool_config")
_REASONING = {"reasoning_content": ("reasoning_content", "reasoning", "thinking", "complex_cot")}
_KWARGS = _own("chat_template_kwargs", *TEMPLATE_VARIABLES)
# The optional columns that the first release ignored.
LATER_NAMES = frozenset({*_SYSTEM_INSTRUCTION, *_TOOL_CONFIG, *_REASONING["reasoning_content"], *_KWARGS, "article"})

_SYSTEM = {"system": ("system", "system_prompt", "system_message", *_SYSTEM_INSTRUCTION), **_KWARGS}
_SETTING = {**_SYSTEM, "tools": ("tools", "functions", *_TOOL_CONFIG)}
_EARLIER = {"history": ("history",), **_SETTING}
_ALPACA = {"input": ("input", "context", "article"), **_EARLIER}
_REASONED_CHAT = {**_SETTING, **_REASONING}
_REASONED_ANSWER = {**_EARLIER, **_REASONING}
_REASONED_ALPACA = {**_ALPACA, **_REASONING}
_TOKEN_MASKS = _own("labels", "attention_mask", "completion_mask", "assistant_masks")

_MESSAGE_ROW = _own("message_id", "role", "text")
_THREAD = {**_own("parent_id", "deleted", "review_result"), "thread": (open_assistant.THREAD,)}

_fallback = partial(Layout, is_fallback=True)
_threaded = partial(Layout, together=("parent_id",), is_correction=True, links=open_assistant.Threads)

# Of the layouts that would read the very same columns, the first that suits the values is taken.
SUPERVISED = (
    Layout(
        "pretraining", supervised.read_chat_as_document, {"messages": CHAT}, {}, _is_lone_answer, is_correction=True
    ),
    Layout("sharegpt", supervised.read_chat, {"conversations": CHAT}, _REASONED_CHAT, _has_from_keys),
    Layout("messages", supervised.read_chat, {"messages": CHAT}, _REASONED_CHAT, _is_no_transcript),
    Layout("alpaca", supervised.read_alpaca, {**_own("instruction"), "output": ANSWER}, _REASONED_ALPACA, _are_texts),
    Layout(
        "alpaca",
        supervised.read_alpaca,
        {"instruction": _QUESTION, "output": ANSWER},
        _REASONED_ALPACA,
        _are_texts,
        together=("input",),
    ),
    # These names count only in pairs, since a lone "source" usually says where a row came from.
    *(
        Layout("source_target", supervised.read_source_target, {"source": source, "target": target}, {}, _are_texts)
        for source, target in [
            (("source", "src"), ("target", "tgt")),
            (("input", "inputs", "input_text"), ("output", "outputs", "output_text", "target", "targets")),
        ]
    ),
    Layout(
        "prompt_completion",
        supervised.read_prompt_completion,
        {"prompt": PROMPT, "completion": ANSWER},
        _REASONED_ANSWER,
    ),
    Layout("text", supervised.read_document, {"text": ("text", "content", "document")}),
    _threaded("oasst", open_assistant.read_message, _MESSAGE_ROW, _THREAD),
    _fallback("oasst", open_assistant.read_tree, _own("prompt"), {}, _is_tree),
    _fallback("messages", supervised.read_chat, {"messages": _OTHER_CHATS}, _REASONED_CHAT, _is_list),
    _fallback("glaive", transcripts.read_glaive, _own("chat"), _own("system"), _is_glaive),
    _fallback("xlam", supervised.read_answer_of_calls, _own("query", "answers"), _SETTING, together=("tools",)),
    _fallback("self_instruct", supervised.read_instances, _own("instruction", "instances"), _SYSTEM),
    _fallback(
        "prompt_completion",
        supervised.read_prompt_completion,
        {"prompt": _OTHER_PROMPTS, "completion": _OTHER_ANSWERS},
        _REASONED_ANSWER,
    ),
    _fallback("segments", supervised.read_segments, _own("segments")),
    _fallback("tokens", supervised.read_token_ids, _own("input_ids"), _TOKEN_MASKS),
)
PAIRED = (
    Layout("hh", pairs.read_transcripts, SIDES, {"prompt": PROMPT, **_SYSTEM}, _are_transcripts),
    Layout("sharegpt_pairs", pairs.read_sharegpt_pair, {"conversations": CHAT, **SIDES}, _SETTING, _are_answers_alone),
    Layout("alpaca_pairs", pairs.read_alpaca_pair, {**_own("instruction"), **SIDES}, _ALPACA, _are_texts),
    Layout(
        "alpaca_pairs", pairs.read_alpaca_pair, {"instruction": _QUESTION, **SIDES}, _ALPACA, _are_texts, ("input",)
    ),
    Layout("orca", pairs.read_preference, {**_own("question"), **SIDES}, _EARLIER),
    Layout("preference", pairs.read_preference, {"prompt": PROMPT, **SIDES}, _EARLIER),
    Layout("implicit_preference", pairs.read_implicit_pair, SIDES, _SETTING, _are_messages),
    _fallback("chat_and_rejected", pairs.read_chat_and_rejected, {"messages": CHAT, **_REJECTED}, _SETTING),
    _fallback("alpaca_pairs", pairs.read_alpaca_pair, {**_own("instruction"), "chosen": ANSWER, **_REJECTED}, _ALPACA),
    _fallback("alpaca_pairs", pairs.read_two_outputs, _own("instruction", "output"), _ALPACA, _has_two_outputs),
    _fallback("preference", pairs.read_preference, {"prompt": PROMPT, "chosen": ANSWER, **_REJECTED}, _EARLIER),
    _fallback("preference", pairs.read_preference, {"prompt": (*PROMPT, "prompt_messages"), **_OTHER_SIDES}, _EARLIER),
    _fallback("implicit_preference", pairs.read_implicit_pair, _OTHER_SIDES, _SETTING, _are_messages),
    _fallback("text_pairs", pairs.read_text_pair, SIDES, {}, _begin_alike, stands_alone=True),
    _fallback("candidates", ranked.read_candidates, {"messages": CHAT}, _SETTING, _has_candidates),
    _fallback(
        "ranked",
        ranked.read_ranked,
        {"prompt": (*PROMPT, "contents"), "answers": ("answers", "completions", "responses")},
        _EARLIER,
        _are_objects,
    ),
    _fallback("numbered", ranked.read_numbered, _own("prompt", "response_0", "response_1", "better_response_id")),
    _fallback("oasst_pairs", open_assistant.read_tree_pairs, _own("prompt"), {}, _is_tree),
    _threaded("oasst_pairs", open_assistant.read_message_pair, _MESSAGE_ROW, {**_THREAD, **_own("rank")}),
)
