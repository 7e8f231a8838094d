"""Made-up messages with marker texts. The markers' positions in a template's output show its structure."""

from typing import Any


def marker(label: object) -> str:
    """Letters and digits only, which come through trimming, escaping and JSON unchanged."""
    return f"Zq7{label}7qZ"


ARGUMENT = marker("argument")
REASONING = marker("reasoning")
_CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters

SYSTEM = {"role": "system", "content": marker("system")}
QUESTION = {"role": "user", "content": marker("question")}
ANSWER = {"role": "assistant", "content": marker("answer")}
REASONED_ANSWER = {**ANSWER, "reasoning_content": REASONING}
FOLLOW_UP = {"role": "user", "content": marker("followup")}
CALL: dict[str, Any] = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _CALL_ID, "function": {"name": "find", "arguments": {"key": ARGUMENT}}}],
}
RESULT = {"role": "tool", "content": marker("result"), "name": "find", "tool_call_id": _CALL_ID}

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds", "parameters": _PARAMETERS}}]
