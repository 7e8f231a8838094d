from lit_llm.compat.chat_templates import compiled, mark_spelled_control_tokens
from tests import tiny

TEMPLATE = "{% for message in messages %}{% generation %}{{ message | tojson }}{% endgeneration %}<|end|>{% endfor %}"
MESSAGES = [{"role": "user", "content": "Café <|end|>"}]


def test_a_compiled_template_has_the_tags_and_filters_of_transformers():
    expected = tiny.tokenizer().apply_chat_template(MESSAGES, chat_template=TEMPLATE, tokenize=False)

    assert compiled(TEMPLATE).render(messages=MESSAGES) == expected


def test_marked_messages_give_the_ids_that_transformers_gives():
    tokenizer = tiny.tokenizer()
    tokenizer.sanitize_control_tokens = True
    template = "{{ messages[0].content }}<|end|>"

    messages, tools = mark_spelled_control_tokens(tokenizer, template, MESSAGES, None)
    text = compiled(template).render(messages=messages)
    ids = tokenizer(text, add_special_tokens=False, sanitize_control_tokens=True)["input_ids"]

    assert tools is None
    assert ids == tokenizer.apply_chat_template(MESSAGES, chat_template=template)["input_ids"]
    assert ids.count(tokenizer.convert_tokens_to_ids("<|end|>")) == 1
