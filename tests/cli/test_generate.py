import io
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationMixin

from lit_llm.export.exporting import export_model
from lit_llm.export.options import ExportOptions
from lit_llm.terminal import visible
from tests import tiny
from tests.export.runs import WIDE, train
from tests.running import command

TEMPLATE = "{{ mood }}" + tiny.TEMPLATE
CHAT = [("user", "hi"), ("assistant", "héllo"), ("user", "why"), ("assistant", "so it is")]


def learn(folder, rows, **data):
    """A model that knows `rows` by heart, exported to model/ in `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_LLM_CACHE", str(folder / "cache"))
        patch.chdir(folder)
        base = tiny.saved(folder / "base", template=TEMPLATE, max_position_embeddings=64, **WIDE)
        run = train(base, tiny.write("rows.jsonl", rows), data=data, settings={"max_epochs": 25})
    export_model(run.policy, folder / "model", ExportOptions(compare=False))
    return run


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    messages = [{"role": role, "content": text} for role, text in CHAT]
    run = learn(folder, [{"messages": messages}], chat_template_kwargs={"mood": "calm"})
    for kind in ("int8", "int4"):
        export_model(run.policy, folder / kind, ExportOptions(quantize=kind, compare=False))
    return folder


@pytest.fixture
def prompts(monkeypatch):
    """The texts that reach the model."""
    seen = []
    generate = GenerationMixin.generate

    def watched(model, **arguments):
        seen.append(tiny.tokenizer().decode(arguments["input_ids"][0]))
        return generate(model, **arguments)

    monkeypatch.setattr(GenerationMixin, "generate", watched)
    return seen


def piped(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))


@pytest.mark.parametrize("model", [".", "model", "int8", "int4"])
def test_a_prompt_is_answered_in_the_trained_format(model, chat, prompts, capsys, caplog):
    assert command(f"generate {chat / model} hi") == 0

    assert capsys.readouterr() == ("héllo\n", "")
    assert not caplog.records
    assert prompts == ["calm<|user|>hi<|end|>\n<|assistant|>"]


def test_the_system_message_and_template_variables_can_be_given(chat, prompts):
    assert command(f"""generate {chat} --system Be. hi --chat_template_kwargs '{{"mood": "wild"}}'""") == 0

    assert prompts == ["wild<|system|>Be.<|end|>\n<|user|>hi<|end|>\n<|assistant|>"]


@pytest.mark.slow
def test_a_source_and_target_model_gets_bare_text_though_its_base_has_a_template(
    tmp_path, monkeypatch, prompts, capsys
):
    learn(tmp_path, [{"source": "un=", "target": "one"}, {"source": "deux=", "target": "two"}])
    capsys.readouterr()
    piped(monkeypatch, "un=\ndeux=\n")

    assert command("generate .") == 0
    assert capsys.readouterr().out == "one\ntwo\n"
    assert command("generate . un= --format chat --max_new_tokens 1") == 0
    assert prompts == ["un=", "deux=", "<|user|>un=<|end|>\n<|assistant|>"]


def test_piped_lines_are_the_turns_of_one_chat_until_a_reset(chat, monkeypatch, prompts, capsys):
    piped(monkeypatch, "hi\r\n\nwhy\n/reset\nhi")

    assert command(f"generate {chat} --max_new_tokens 12") == 0

    assert capsys.readouterr().out == "héllo\nso it is\nhéllo\n"
    first = "calm<|user|>hi<|end|>\n<|assistant|>"
    assert prompts == [first, f"{first}héllo<|end|>\n<|user|>why<|end|>\n<|assistant|>", first]


def test_a_dash_takes_all_of_standard_input_as_one_prompt(chat, monkeypatch, prompts):
    piped(monkeypatch, "a\nb\n")

    assert command(f"generate {chat} - --max_new_tokens 1") == 0

    assert prompts == ["calm<|user|>a\nb<|end|>\n<|assistant|>"]


def test_text_shows_before_the_answer_is_complete(chat, capsys):
    shown = []

    def look(module, *_):
        if isinstance(module, GenerationMixin):
            shown.append(capsys.readouterr().out)

    with torch.nn.modules.module.register_module_forward_hook(look):
        assert command(f"generate {chat} hi") == 0

    assert shown == ["", "h", "", "é", "l", "l", "o"]  # é is two tokens


def test_a_chat_at_a_terminal_outlives_an_interrupt_and_a_refused_prompt(chat, monkeypatch, prompts, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdin", Terminal(f"dropped\n{'long' * 20}\nhi\n"))
    with torch.nn.modules.module.register_module_forward_hook(interrupt) as hook:
        assert command(f"generate {chat}") == 0

    out, err = capsys.readouterr()
    assert prompts[1:] == ["calm<|user|>hi<|end|>\n<|assistant|>"]
    assert "héllo\n" in out
    assert "That turn is dropped" in err
    assert "the model takes 64" in err


def test_a_long_chat_forgets_its_oldest_turns_and_says_so(chat, monkeypatch, prompts, capsys):
    piped(monkeypatch, f"hi\n{'x' * 54}\n")

    assert command(f"generate {chat}") == 0

    assert prompts[1] == f"calm<|user|>{'x' * 54}<|end|>\n<|assistant|>"
    err = capsys.readouterr().err
    assert "the chat forgets 1 turn" in err
    assert "cut at the model's limit of 64 tokens" in err


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.4}, {"repetition_penalty": 9.0}], ids=str
)
def test_sampling_is_that_of_plain_transformers(settings, llama, capsys):
    options = " ".join(f"--{name} {value}" for name, value in settings.items())
    assert command(f"generate {llama} hi --temperature 0.7 --seed 5 --max_new_tokens 12 --device cpu {options}") == 0

    tokenizer = AutoTokenizer.from_pretrained(llama)
    model = AutoModelForCausalLM.from_pretrained(llama)
    ids = tokenizer("<|user|>hi<|end|>\n<|assistant|>", return_tensors="pt")["input_ids"]
    torch.manual_seed(5)
    output = model.generate(ids, do_sample=True, temperature=0.7, max_new_tokens=12, **{"top_k": 0} | settings)
    said = tokenizer.decode(output[0, ids.shape[1] :]).removesuffix("<|end|>")
    assert capsys.readouterr().out == visible(said) + "\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{chat} ''", "the prompt is empty"),
        ("{chat} caf\udce9", "not valid UTF-8"),
        ("{chat} hi --top_p 0.9", "top_p needs a temperature"),
        ("{chat} hi --seed 1", "--seed needs a --temperature"),
        ("{chat} hi --temperature -1", "temperature must be 0 or more"),
        ("{chat} hi --format text --system Be.", "takes no system message"),
        ("{chat} hi --chat_template_kwargs mood", "takes a JSON object"),
        ("""{chat} hi --chat_template_kwargs '{{"mod": 1}}'""", "never reads"),
        ("{chat} hi --device abacus", "--device abacus cannot be used"),
        ("./missing hi", "there is no model folder"),
        ("run hi", "has no model/"),
        ("run/adapter hi", "holds an adapter"),
        ("run/checkpoints/last.ckpt hi", "lit-llm export"),
    ],
)
def test_bad_input_is_one_line_that_names_the_cause(arguments, message, chat, capsys):
    for file in map(Path, ("run/checkpoints/last.ckpt", "run/adapter/adapter_config.json")):
        file.parent.mkdir(parents=True)
        file.touch()

    assert command(f"generate {arguments.format(chat=chat)}") == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate model hi --top_k many", "--top_k must be a whole number, not many"),
        ("generate model hi --temperature nan", "--temperature must be a number, not nan"),
        ("generate model hi there", "unrecognized arguments: there"),
        ("export run out --quantize int2", "--quantize must be one of int"),
        ("push model", "required: hub_repo"),
    ],
)
def test_a_bad_flag_ends_with_the_usage_and_one_line(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(arguments)

    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("text", ["null", "007", "{a: b}"])
def test_a_prompt_or_system_message_that_looks_like_yaml_stays_text(text, chat, prompts):
    assert command(f"generate {chat} --system '{text}' '{text}' --max_new_tokens 1") == 0

    assert prompts == [f"calm<|system|>{text}<|end|>\n<|user|>{text}<|end|>\n<|assistant|>"]


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["model", "int8", "int4"])
def test_a_gpu_gives_the_answer_too(model, chat, capsys):
    assert command(f"generate {chat / model} hi --device cuda") == 0

    assert capsys.readouterr().out == "héllo\n"
