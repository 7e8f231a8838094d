"""A data set's `type`, and the keys that go with it, as a source's `format`, `columns` and `roles`."""

from dataclasses import dataclass, field
from string import Formatter

from lit_llm.axolotl import distillation
from lit_llm.axolotl.conversion import Section
from lit_llm.axolotl.keys import REWARD_MODELS, settle_the_rest
from lit_llm.errors import UserError

MODEL_S_OWN = "tokenizer_default"
RUN_S_CHOICE = "the run's"

# The types that get the Alpaca prompt, with their columns. After a colon, a type may name another style of prompt.
_INSTRUCTION_TYPES = {
    "alpaca": {},
    "gpteacher": {"output": "response"},
    "oasst": {"instruction": "INSTRUCTION", "output": "RESPONSE"},
    "jeopardy": {"instruction": "question", "input": "category", "output": "what is {answer}"},
}
_STYLES = {"chat": "vicuna_v1", "chatml": "chatml", "phi": MODEL_S_OWN}
# What follows `chatml.` or `llama3.` in the type of pairs, with the column of the prompt where that is fixed.
_PAIR_TYPES = {
    "default": None,
    "argilla_chat": None,
    "icr": "input",
    "intel": "question",
    "prompt_pairs": "prompt",
    "ultra": "prompt",
}
# Likewise for KTO. In argilla_chat, `completion` holds the whole chat.
_FEEDBACK_TYPES = {"argilla": "instruction", "intel": "question", "prompt_pairs": "prompt", "ultra": "prompt"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
# The keys of a message that are read without being named, as docs/formats.md lists them.
_MESSAGE_KEYS = {
    "role": ("role", "from", "speaker", "author"),
    "content": ("content", "value", "text"),
    "training": ("train", "training", "weight", "loss"),
    "training_detail": ("train_detail", "train_details", "training_detail"),
}


@dataclass
class RowLayout:
    """How a data set's rows are read. `template` is None for rows that go through none."""

    format: str | None
    template: str | None
    columns: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)


def layout_of(dataset: Section, method: str | None) -> RowLayout | None:
    """`method` is the config's `rl`. None if the type is refused."""
    readers = {None: (_supervised, _own_instructions), "kto": (_feedback, _own_feedback)}
    by_name, by_mapping = readers.get(method, (_pairs, _own_pairs))
    kind = dataset.get("type", (str, dict))
    if isinstance(kind, dict):
        own = dataset.within("type", kind)
        spelled_out = by_mapping(own)
        settle_the_rest(own, {}, {})
        return spelled_out
    layout = by_name(dataset, kind)
    if layout is None:
        is_for_rewards = kind.startswith(("bradley_terry", "stepwise_supervised"))
        remedy = "a source's `columns` take templates"
        dataset.refuse(REWARD_MODELS if is_for_rewards else f"the data set type {kind}; {remedy}", "type")
    return layout


def _supervised(dataset: Section, kind: str | None) -> RowLayout | None:
    name, _, style = (kind or "").partition(":")
    if name in _INSTRUCTION_TYPES and style in ("", "instruct", *_STYLES):
        if style in _STYLES:
            dataset.differs(f"a chat template stands in for Axolotl's {style} style of the Alpaca prompt", "type")
        return RowLayout("alpaca", _STYLES.get(style, "alpaca"), dict(_INSTRUCTION_TYPES[name]))
    if kind in ("chat_template", "sharegpt", *distillation.ROW_TYPES):
        messages = "conversations" if kind == "sharegpt" else "messages"
        columns = _columns(dataset, messages=("field_messages", messages), tools=("field_tools", "tools"))
        return RowLayout("messages", RUN_S_CHOICE, columns, _chat_keys(dataset))
    if kind == "completion":
        return RowLayout("text", None, _columns(dataset, text=("field", "text")))
    return {None: RowLayout("tokens", None), "input_output": RowLayout("segments", None)}.get(kind)


def _pairs(dataset: Section, kind: str | None) -> RowLayout | None:
    family, _, variant = (kind or "passthrough").partition(".")
    variant = variant or "default"
    if family == "chat_template" and variant in ("default", "argilla_chat", "argilla"):
        columns = _columns(dataset, chosen=("field_chosen", "chosen"), rejected=("field_rejected", "rejected"))
        if variant != "default":
            return RowLayout("implicit_preference", RUN_S_CHOICE, columns, _chat_keys(dataset))
        columns |= _columns(dataset, prompt=("field_messages", "messages"))
        return RowLayout("preference", RUN_S_CHOICE, columns, _chat_keys(dataset))
    if family in ("chatml", "llama3") and variant in _PAIR_TYPES:
        prompt = _PAIR_TYPES[variant]
        if variant == "argilla_chat":
            return RowLayout("implicit_preference", family)
        return RowLayout("preference", family, {"prompt": prompt} if prompt else {})
    if (family, variant) == ("passthrough", "default"):
        dataset.differs("pairs go through the chat template unless their text has been through it already", "type")
        return RowLayout(None, RUN_S_CHOICE)
    return None


def _feedback(dataset: Section, kind: str | None) -> RowLayout | None:
    if kind is None:
        dataset.differs("rows go through the chat template unless their text has been through it already", "type")
        return RowLayout(None, RUN_S_CHOICE)
    family, _, variant = kind.partition(".")
    if family not in ("chatml", "llama3"):
        return None
    if variant == "argilla_chat":
        return RowLayout("messages", family, {"messages": "completion"})
    return (
        RowLayout("prompt_completion", family, {"prompt": _FEEDBACK_TYPES[variant]})
        if variant in _FEEDBACK_TYPES
        else None
    )


def _columns(dataset: Section, **slots: tuple[str, str]) -> dict[str, str]:
    """`slots` gives, for each of our columns, Axolotl's key and its default."""
    columns = {slot: dataset.get(key, str, default) for slot, (key, default) in slots.items()}
    dataset.use(*(key for key, _ in slots.values()))
    return {slot: column for slot, column in columns.items() if column != slot}


def _chat_keys(dataset: Section) -> dict[str, str]:
    """Checks that the messages are read and masked as lit-llm does it, and gives the source's `roles`."""
    roles = dataset.within("roles", dataset.get("roles", dict, {}))
    renamed = {theirs: ours for ours in roles.unsettled() for theirs in roles.names(ours) if theirs != ours}
    dataset.use("roles")
    mappings = dataset.get("message_property_mappings", dict, {})
    named = [("message_property_mappings", ours, theirs) for ours, theirs in mappings.items()]
    named += [(f"message_field_{ours}", ours, dataset.get(f"message_field_{ours}", str)) for ours in _MESSAGE_KEYS]
    for key, ours, theirs in named:
        if theirs not in (None, ours, *_MESSAGE_KEYS.get(ours, ())):
            dataset.refuse(f'messages that have their {ours} under "{theirs}"; rename that key in the rows', key)
    if dataset.get("field_thinking", str) not in (None, *_REASONING_KEYS):
        dataset.refuse(f"reasoning under other keys than {', '.join(_REASONING_KEYS)}", "field_thinking")
    trained = {renamed.get(role, role) for role in dataset.names("roles_to_train") or ["assistant"]}
    if not trained <= {"assistant", "gpt", "model"} or dataset.get("roles_to_train") == []:
        dataset.refuse("learning other turns than the assistant's, or none but the marked ones", "roles_to_train")
    for key in ("train_on_eos", "train_on_eot"):
        if dataset.get(key, str, "turn") != "turn":
            dataset.refuse("learning other ends of turns than those of the answers", key)
    return renamed


def _own_instructions(own: Section) -> RowLayout:
    """A prompt that the config spells out is a source with no template."""
    columns = {name: own.get(f"field_{name}", str, name) for name in ("instruction", "input", "output", "system")}
    with_input = own.get("format", str, "{instruction} {input} ")
    has_input = own.get("field_input") or "{input}" in own.get("format", str, "")
    prompt = with_input if has_input else own.get("no_input_format", str, own.get("format", str, "{instruction} "))
    if has_input:
        own.differs(
            "a row with an empty input gets `format` too, and not `no_input_format`", "format", "no_input_format"
        )
    fields = {name: f"{{{column}}}" for name, column in columns.items()}
    system_prompt = own.get("system_prompt", str)
    if system_prompt and own.get("field_system"):
        own.differs("each row's system text comes from its column, and system_prompt is not used", "system_prompt")
    elif system_prompt:
        fields["system"] = _escaped(system_prompt)
    if system_prompt or own.get("field_system"):
        prompt = own.get("system_format", str, "{system}") + prompt
    own.use(*(f"field_{name}" for name in columns), "format", "no_input_format", "system_prompt", "system_format")
    return RowLayout("source_target", None, {"source": _template(prompt, fields), "target": columns["output"]})


def _own_pairs(own: Section) -> RowLayout:
    return RowLayout("preference", "none", _own_columns(own, "prompt", "chosen", "rejected"))


def _own_feedback(own: Section) -> RowLayout:
    columns = _own_columns(own, "prompt", "completion") | _columns(own, label=("field_label", "label"))
    return RowLayout("prompt_completion", "none", columns)


def _own_columns(own: Section, *slots: str) -> dict[str, str]:
    fields = {name: "{" + own.get(f"field_{name}", str, name) + "}" for name in (*slots, "system")}
    columns = {slot: _template(own.get(f"{slot}_format", str, f"{{{slot}}}"), fields) for slot in slots}
    keys = [*(f"field_{name}" for name in fields), *(f"{slot}_format" for slot in slots)]
    own.use(*keys)
    return columns | {"system": ""}


def _template(written: str, fields: dict[str, str]) -> str:
    """Python's format string over Axolotl's names, as a column template over the rows' own."""
    try:
        return "".join(
            _escaped(text) + ("" if name is None else fields[name]) for text, name, _, _ in Formatter().parse(written)
        )
    except (KeyError, ValueError):
        raise UserError(f"the format {written!r} may hold only {', '.join(f'{{{name}}}' for name in fields)}") from None


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
