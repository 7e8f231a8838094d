"""Adds a GGUF file and its Modelfile to an export, with llama.cpp's own converter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from lit_llm import terminal
from lit_llm.errors import UserError, require
from lit_llm.export.modelfile import modelfile
from lit_llm.extras import require_package
from lit_llm.policy import Policy
from lit_llm.storage import atomically, remove

_CONVERTER = "convert_hf_to_gguf.py"
_QUANTIZER = "llama-quantize"
_OF_THE_CONVERTER = ("f32", "f16", "bf16", "q8_0")  # the other types are made from bf16, by the quantiser


def check_tools(kind: str) -> None:
    _converter()
    require_package("sentencepiece", "export.gguf")
    problem = f"export.gguf: {kind} needs llama.cpp's {_QUANTIZER} on PATH; q8_0 and bf16 do not"
    require(kind in _OF_THE_CONVERTER or shutil.which(_QUANTIZER), problem)


def add_gguf(policy: Policy, kind: str, folder: Path, system_prompt: str | None) -> None:
    path = folder / f"model-{kind}.gguf"
    unquantized = folder / ".unquantized.gguf"
    convert: list[str | Path] = [sys.executable, _converter(), folder, "--outtype"]
    with terminal.err.status(f"Converting to {path.name}"), atomically(path) as partial:
        if kind in _OF_THE_CONVERTER:
            _run([*convert, kind, "--outfile", partial], folder)
        else:
            try:
                _run([*convert, "bf16", "--outfile", unquantized], folder)
                _run([_QUANTIZER, unquantized, partial, kind], folder)
            finally:
                remove(unquantized)
    text = modelfile(path.name, policy.source.tokenizer, policy.chat, system_prompt)
    (folder / "Modelfile").write_text(text, encoding="utf-8")
    terminal.out.print(terminal.visible(f"{path} is for llama.cpp, and the Modelfile beside it for Ollama"))


def _converter() -> Path:
    tree = os.environ.get("LLAMA_CPP")
    path = Path(tree).expanduser() / _CONVERTER if tree else Path(shutil.which(_CONVERTER) or _CONVERTER)
    require(path.is_file(), f"export.gguf needs {_CONVERTER}: set LLAMA_CPP to a copy of llama.cpp's source tree")
    return path


def _run(command: list[str | Path], folder: Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UserError(f"the model in {folder} is whole, but llama.cpp could not convert it: {cause}")
