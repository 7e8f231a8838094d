import pytest

from lit_llm.export.modelfile import modelfile
from lit_llm.policy import Chat
from tests import tiny

CHAT = Chat(None, [256])


def test_it_has_the_text_around_each_role_and_the_stop_token():
    expected = '''FROM ./m.gguf
TEMPLATE """{{- range $index, $message := .Messages }}
{{- if eq .Role "system" }}{{ "<|system|>" }}{{ .Content }}{{ "<|end|>\\n<|user|>" }}
{{- else if eq .Role "assistant" }}{{ "<|end|>\\n<|assistant|>" }}{{ .Content }}{{ "<|end|>\\n<|user|>" }}
{{- else }}{{ if eq $index 0 }}{{ "<|user|>" }}{{ end }}{{ .Content }}
{{- end }}
{{- end }}{{ "<|end|>\\n<|assistant|>" }}"""
PARAMETER stop "<|end|>"
'''

    assert modelfile("m.gguf", tiny.tokenizer(), CHAT) == expected


def test_quotes_in_the_trained_template_cannot_end_the_modelfile_s_string():
    written = modelfile("m.gguf", tiny.tokenizer(), Chat(f'"""{tiny.TEMPLATE}', [256]))

    assert written.count('"""') == 2 and r"\x22\x22\x22<|user|>" in written


def test_the_run_s_system_prompt_is_the_default():
    assert '\nSYSTEM """Route it.\nBe brief."""\n' in modelfile(
        "m.gguf", tiny.tokenizer(), CHAT, "Route it.\nBe brief."
    )


def test_a_model_of_bare_text_gets_the_bare_prompt():
    assert 'TEMPLATE """{{ .Prompt }}"""' in modelfile("m.gguf", tiny.tokenizer(), None)


@pytest.mark.parametrize("part", ["{{ loop.index }}", "{{ messages | length }}"])
def test_a_template_that_counts_its_messages_is_not_guessed_at(part, capsys):
    template = tiny.TEMPLATE.replace("{{ m.content }}", part + "{{ m.content }}")

    assert "TEMPLATE" not in modelfile("m.gguf", tiny.tokenizer(), Chat(template, [256]))
    assert "by hand" in capsys.readouterr().err
