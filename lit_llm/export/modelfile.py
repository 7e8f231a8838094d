"""Ollama's Modelfile, with the trained chat template translated to Go's template language."""

import json
import re
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedTokenizerBase

from lit_llm import terminal
from lit_llm.data.chat import ChatTemplate
from lit_llm.data.chat.rendering import Renderer
from lit_llm.policy import Chat
from lit_llm.secrets import scrub_text

_MARK = re.compile(r"Text\d[.]")
_TEMPLATE = """\
{{{{- range $index, $message := .Messages }}}}
{{{{- if eq .Role "system" }}}}{before_system}{{{{ .Content }}}}{after_system}
{{{{- else if eq .Role "assistant" }}}}{before_answer}{{{{ .Content }}}}{after_answer}
{{{{- else }}}}{{{{ if eq $index 0 }}}}{opening}{{{{ end }}}}{{{{ .Content }}}}
{{{{- end }}}}
{{{{- end }}}}{generation_prompt}"""


@dataclass(frozen=True)
class _Frame:
    """The text that a template puts around the messages of a plain chat.

    Attributes:
        opening: Before the first question, in a chat without a system message.
    """

    opening: str
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    generation_prompt: str

    @classmethod
    def of(cls, render: Renderer) -> Self | None:
        """None if the template's text depends on more than each message's role."""

        def between(*roles: str) -> list[str]:
            messages = [{"role": role, "content": f"Text{number}."} for number, role in enumerate(roles)]
            return _MARK.split(render.attempt(messages, prompt=True))

        plain = between("user", "assistant", "user")
        if len(plain) != 4:
            return None
        opening, before_answer, after_answer, generation_prompt = plain
        exchanges = [before_answer, after_answer, before_answer, after_answer, generation_prompt]
        instructed = between("system", "user", "assistant", "user", "assistant", "user")
        if instructed == [""]:  # it refuses a system message, which then goes before the first question
            instructed = [opening, "\n\n", *exchanges]
        is_regular = between("user") == [opening, generation_prompt] and instructed[2:] == exchanges
        return cls(opening, *instructed[:2], *plain[1:]) if is_regular else None


def modelfile(
    weights: str, tokenizer: PreTrainedTokenizerBase, chat: Chat | None, system_prompt: str | None = None
) -> str:
    """For the GGUF file called `weights`, in the same folder."""
    lines = [f"FROM ./{weights}"]
    template = _go_template(tokenizer, chat) if chat else "{{ .Prompt }}"
    if template is None:
        terminal.warn("the chat template has no plain form for Ollama; write the Modelfile's TEMPLATE by hand")
    else:
        lines.append(f'TEMPLATE """{template}"""')
    if system_prompt and '"""' in system_prompt:
        terminal.warn("a Modelfile cannot hold three quotes in a row, so this one lacks the system prompt")
    elif system_prompt:
        lines.append(f'SYSTEM """{scrub_text(system_prompt)}"""')
    stops = tokenizer.convert_ids_to_tokens(chat.stop_token_ids) if chat else []
    lines += [f'PARAMETER stop "{stop}"' for stop in dict.fromkeys([*stops, tokenizer.eos_token]) if stop]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: PreTrainedTokenizerBase, chat: Chat) -> str | None:
    frame = _Frame.of(ChatTemplate(tokenizer, chat.template).render)
    if frame is None:
        return None
    texts = vars(frame).copy()
    if tokenizer.bos_token and tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:  # Ollama adds it too
        for start in ("opening", "before_system"):
            texts[start] = texts[start].removeprefix(tokenizer.bos_token)
    return _TEMPLATE.format(**{name: _literal(text) for name, text in texts.items()})


def _literal(text: str) -> str:
    """As a Go string, in which no brace, quote or blank can be taken for the template's or the Modelfile's own."""
    escaped = "".join("\\x22" if one == '"' else json.dumps(one, ensure_ascii=False)[1:-1] for one in text)
    return f'{{{{ "{escaped}" }}}}' if text else ""
