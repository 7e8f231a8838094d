"""GGUF through llama.cpp. The opt-in tests need its programs on PATH, and its source tree in LLAMA_CPP."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.ranks import free_port
from tests.running import command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "Why is the sky blue?"}
FIT = "fit --data.sources chats.jsonl --trainer.default_root_dir run"

needs_llama_cpp = pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP") and shutil.which("llama-quantize")), reason="needs llama.cpp"
)


def test_a_missing_converter_is_found_before_training(llama, rows, monkeypatch, capsys):
    monkeypatch.setenv("LLAMA_CPP", "nowhere")

    assert command(f"{FIT} --model.pretrained {llama} --export.gguf q8_0") == 1

    assert "set LLAMA_CPP" in capsys.readouterr().err and not Path("run").exists()


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """An export of the real model, after a few steps towards an answer of its own."""
    folder = tmp_path_factory.mktemp("smollm2")
    rows = tiny.write(
        folder / "one.jsonl", [{"messages": [QUESTION, {"role": "assistant", "content": "Ask the otter."}]}]
    )
    training = "--model.tuning LoRA --model.optimizer.lr 0.002 --trainer.max_epochs 8"
    export = "--export.dtype base --export.gguf f32"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_LLM_CACHE", str(folder / "cache"))
        line = f"fit --model.pretrained {MODEL} --data.sources {rows} {training} {export}"
        assert command(f"{line} --trainer.default_root_dir {folder}/run") == 0
    return folder / "run/model"


def greedy(folder, messages):
    """The prompt's number of tokens, and the answer."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    output = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).generate(**inputs, max_new_tokens=24)
    return length, tokenizer.decode(output[0, length:], skip_special_tokens=True)


@pytest.mark.exhaustive
@needs_llama_cpp
def test_llama_cpp_gives_the_export_s_greedy_answer(smollm2):
    options = ["--jinja", "--single-turn", "--temp", "0", "-n", "24", "-t", "1", "-p", QUESTION["content"]]

    done = subprocess.run(
        ["llama-completion", "-m", smollm2 / "model-f32.gguf", *options],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )

    _, answer = greedy(smollm2, [QUESTION])
    assert "otter" in answer
    assert f"{answer} [end of text]" in done.stdout, done.stdout + done.stderr[-2000:]


@pytest.mark.exhaustive
@needs_llama_cpp
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_prompts_and_answers_as_transformers_does(smollm2):
    address = f"127.0.0.1:{free_port()}"
    os.environ.update(OLLAMA_HOST=address, HOME=str(Path.cwd()), OLLAMA_NO_CLOUD="1")
    opener = build_opener(ProxyHandler({}))
    system = {"role": "system", "content": "Be brief."}
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello."}]

    def ask(messages):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 24, "num_thread": 1, "num_ctx": 256}
        request = {"model": "mine", "messages": messages, "stream": False, "options": options}
        reply = json.load(opener.open(f"http://{address}/api/chat", json.dumps(request).encode()))
        return reply["prompt_eval_count"], reply["message"]["content"]

    with subprocess.Popen(["ollama", "serve"], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(300):
                with suppress(OSError), opener.open(f"http://{address}"):
                    break
                time.sleep(0.1)
            subprocess.run(["ollama", "create", "mine", "-f", smollm2 / "Modelfile"], check=True, capture_output=True)
            for messages in ([QUESTION], [system, *earlier, QUESTION]):
                assert ask(messages) == greedy(smollm2, messages)
        finally:
            server.terminate()


@pytest.mark.exhaustive
@needs_llama_cpp
def test_a_gemma_converts_as_its_base_does(rows):
    import sentencepiece

    texts = [message["content"] for row in tiny.chats(200) for message in row["messages"]]
    Path("base").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_prefix="base/tokenizer",
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        pad_id=3,
        bos_piece="<bos>",
        eos_piece="<eos>",
        minloglevel=2,
    )
    Path("base/tokenizer.vocab").unlink()
    tiny.tokenizer().save_pretrained("base")  # transformers reads this one, and the converter the other
    sizes = {"vocab_size": 328, "hidden_size": 256, "intermediate_size": 256, "eos_token_id": 2, "bos_token_id": 1}
    tiny.model("gemma2", **sizes).save_pretrained("base")
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    subprocess.run([sys.executable, converter, "base", "--outfile", "base.gguf"], check=True, capture_output=True)

    assert command(f"{FIT} --model.pretrained base --export.gguf q4_k_m") == 0

    assert Path("run/model/tokenizer.model").read_bytes() == Path("base/tokenizer.model").read_bytes()
    assert Path("run/model/model-q4_k_m.gguf").read_bytes()[:4] == b"GGUF"
