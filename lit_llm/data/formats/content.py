"""A message's content: text, or a list of parts as OpenAI, Anthropic, Bedrock, Vertex and LLaMA-Factory write them."""

from dataclasses import dataclass, field
from typing import Any

from lit_llm.data.formats.cells import as_fields, as_json, as_text, fold, fold_keys, glimpse, take
from lit_llm.data.formats.context import RowContext
from lit_llm.data.formats.marks import Piece, joined, take_mark
from lit_llm.data.formats.tools import CALL_ID_KEYS, read_calls
from lit_llm.data.notes import Correction
from lit_llm.data.records import Message
from lit_llm.errors import RowError

TEXT_KEYS = ("content", "value", "text", "parts", "refusal")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")

# A part says its kind under "type". Bedrock's and Vertex's have no type, and say it by the key that holds them.
_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = (*REASONING_KEYS, "reasoningcontent", "reasoning_text")
_CALLS = ("tool_call", "tool_calls", "tool_use", "tooluse", "function_call", "functioncall")
_RESULTS = ("tool_result", "toolresult", "tool_response", "function_response", "functionresponse")
_MEDIA = (
    *("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url"),
    *("file", "input_file", "document", "file_data", "filedata", "inline_data", "inlinedata"),
)
_KINDS = frozenset(_TEXT + _REASONING + _CALLS + _RESULTS + _MEDIA)


@dataclass
class Content:
    """The parts of a message, sorted by kind. Each of `results` is a message of its own in a chat template."""

    text: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)


def read_content(value: Any, role: str, row: RowContext) -> Content:
    if not isinstance(value, list | dict):
        row.require_finite(value, "the content")
        return Content([Piece(as_text(value, "the content"))])
    parts = value if isinstance(value, list) else [value]
    if role == "tool" and not _are_parts(parts, row):
        return Content([Piece(as_json(value, "a tool's result"))])
    content = Content()
    for part in parts:
        fields = fold_keys(part) if isinstance(part, dict) else {"text": part}
        _add_part(content, fields, row)
        row.left_over("key of a content part", fields)
    return content


def take_id_and_name(message: Message, fields: dict[str, Any]) -> None:
    """Moves the keys that say which call a message answers, or who speaks, from `fields` to `message`."""
    call_id = as_text(take(fields, CALL_ID_KEYS), '"tool_call_id"')
    if call_id:
        message["tool_call_id"] = call_id
    name = as_text(fields.pop("name", None), '"name"')
    if name:
        message["name"] = name


def _kind(fields: dict[str, Any]) -> str:
    if "type" in fields:
        return fold(str(fields["type"]))
    return "text" if "text" in fields else next((key for key in fields if key in _KINDS), "")


def _are_parts(items: list[Any], row: RowContext) -> bool:
    """Tells content parts from a tool's result that happens to be a list of objects."""
    parts = [fold_keys(item) if isinstance(item, dict) else {} for item in items]
    others = [fields for fields in parts if not _is_openai_part(fields)]
    if not others:
        return bool(parts)
    are_parts = all(_kind(fields) in _RESULTS or (_kind(fields) == "text" and "value" in fields) for fields in others)
    return are_parts and row.corrects(Correction.NEW_SHAPES)


def _is_openai_part(fields: dict[str, Any]) -> bool:
    kind = fields.get("type")
    return (kind in _TEXT and "text" in fields) or (kind in _MEDIA and kind in fields)


def _add_part(content: Content, fields: dict[str, Any], row: RowContext) -> None:
    """Takes from `fields` what it uses."""
    kind = _kind(fields)
    if not kind:
        raise RowError(f"the content holds {glimpse(fields)}, where text is needed; save it as a string")
    fields.pop("type", None)
    if kind in _TEXT:
        is_thought = fields.pop("thought", False) is True and row.corrects(Correction.NEW_KEYS)  # Vertex
        text = take(fields, TEXT_KEYS)
        row.require_finite(text, "a text part")
        piece = Piece(as_text(text, "a text part"), take_mark(fields, row, of_part=True))
        (content.reasoning if is_thought else content.text).append(piece)
    elif kind in _REASONING:
        reasoning = _reasoning_text(take(fields, _REASONING + TEXT_KEYS), row)
        content.reasoning.append(Piece(reasoning, take_mark(fields, row, of_part=True)))
    elif kind in _CALLS:
        row.read_new_shape()
        calls = read_calls(_take_body(fields, kind), "a tool call part", row)
        if len(calls) == 1 and "id" not in calls[0] and "tool_call_id" in fields:
            calls = [{"id": as_text(fields.pop("tool_call_id"), "a call's id"), **calls[0]}]
        content.calls += calls
    elif kind in _RESULTS:
        row.read_new_shape()
        result = _read_result(_take_body(fields, kind), row)
        take_id_and_name(result, fields)
        content.results.append(result)
    elif kind in _MEDIA:
        row.needs_media(f'media, since a content part has the type "{kind}"', was_refused=True)
        fields.clear()
    else:
        raise RowError(f'a content part has the type "{kind}", which is not text, reasoning, a tool call or a result')


def _take_body(fields: dict[str, Any], kind: str) -> Any:
    """A call or a result lies under a key of its part, or is the part itself."""
    body = take(fields, (kind, "value"))
    if body is None:
        body = fields.copy()
        fields.clear()
    return body


def _reasoning_text(value: Any, row: RowContext) -> str:
    """Bedrock nests the text in two objects, and Mistral in a list of parts."""
    if isinstance(value, list):
        return "".join(_reasoning_text(item, row) for item in value)
    if not isinstance(value, dict):
        return as_text(value, "a reasoning part")
    fields = fold_keys(value)
    fields.pop("type", None)
    text = _reasoning_text(take(fields, ("reasoningtext", "reasoning_text", "text")), row)
    row.left_over("key of a content part", fields)
    return text


def _read_result(body: Any, row: RowContext) -> Message:
    fields = as_fields(body, "a tool result part") if not isinstance(body, str) else {"content": body}
    result = take(fields, ("content", "response", "output", "result"))
    if isinstance(result, list) and result and all(map(_is_bedrock_block, result)):
        blocks = [block["text"] if "text" in block else block["json"] for block in result]
    else:
        blocks = [result]
    text = "".join(joined(read_content(block, "tool", row).text) for block in blocks)
    message: Message = {"role": "tool", "content": text}
    if "id" in fields:  # Vertex
        fields.setdefault("tool_call_id", fields.pop("id"))
    take_id_and_name(message, fields)
    row.left_over("key of a tool result", fields)
    return message


def _is_bedrock_block(item: Any) -> bool:
    return isinstance(item, dict) and list(item) in (["text"], ["json"])
