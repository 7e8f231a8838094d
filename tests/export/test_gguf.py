"""The GGUF commands of docs/export.md. They need llama.cpp's programs on PATH, and its source in LLAMA_CPP."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lit_llm.export.exporting import export_model
from tests import tiny
from tests.export.runs import train

PAGE = Path(__file__).parents[2] / "docs" / "export.md"
SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.mark.exhaustive
@pytest.mark.skipif(not (os.environ.get("LLAMA_CPP") and shutil.which("llama-quantize")), reason="needs llama.cpp")
def test_llama_cpp_gives_the_trained_answer_by_the_documented_commands():
    turns = [{"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "Ask the otter."}]
    run = train(
        "HuggingFaceTB/SmolLM2-135M-Instruct",  # the converter takes only tokenizers that it knows
        tiny.write("one.jsonl", [{"messages": turns}]),
        random_init=True,
        config_overrides=SMALL | HEADS,
        optimizer={"lr": 0.003},
        settings={"max_epochs": 40},
    )
    export_model(run.policy, "my-model")
    (commands,) = re.findall(r"```sh\n(python [^`]*convert_hf_to_gguf[^`]*)```", PAGE.read_text(encoding="utf-8"))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(
        ["sh", "-ec", commands], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )

    assert done.returncode == 0, done.stderr[-2000:]
    assert "Ask the otter. [end of text]" in done.stdout
