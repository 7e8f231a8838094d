"""Private names of transformers' chat templates.

`apply_chat_template` lets no function reach a template, so the template's clock cannot be fixed for a run.
`data.chat.rendering` therefore renders the compiled template itself, after the same two steps.
"""

from jinja2 import Template
from transformers import PreTrainedTokenizerBase
from transformers.utils import chat_template_utils


def compiled(template: str) -> Template:
    """The template in transformers' sandbox, with its filters and tags. transformers caches the result."""
    return chat_template_utils._compile_jinja_template(template)


def mark_spelled_control_tokens(
    tokenizer: PreTrainedTokenizerBase, template: str, messages: list[dict], tools: list[dict] | None
) -> tuple[list[dict], list[dict] | None]:
    """Marks the control tokens that messages and tools spell, so that `sanitize_control_tokens` keeps them text."""
    (messages,), tools, *_ = tokenizer._mark_chat_inputs(template, [messages], tools, None, {}, True, False)
    return messages, tools
