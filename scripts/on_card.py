"""Run the `gpu` tests and the benchmark on a CUDA device, with no network.

    python scripts/on_card.py

The model has SmolLM3-3B's shape and random weights. The rows are random words, of one token each. lit-llm runs with its
defaults, with `compile`, and with Liger's kernels if they are installed. The targets are 50% model FLOP utilisation,
and twice TRL's tokens a second.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch
from benchmarks.jobs import BEST, COMPILED, CONTESTANTS, DEFAULTS, LIGER, OURS, VARIANTS, Figures
from benchmarks.workloads import write_rows
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, SmolLM3Config

from lit_llm.callbacks.throughput import peak_flops

ROOT = Path(__file__).resolve().parents[1]
WORDS = [f"w{number}" for number in range(1000)]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
MINIATURE = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 1024}


def write_model(folder: Path, device: str) -> None:
    vocabulary = {word: number for number, word in enumerate(["<end>", "<unk>", "user", "assistant", *WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)
    config = SmolLM3Config(bos_token_id=None, pad_token_id=None, eos_token_id=0, **MINIATURE if device == "cpu" else {})
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def random_rows(count: int) -> list[dict[str, list[dict[str, str]]]]:
    draw = random.Random(0)

    def turn(role: str, most: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(most // 8, most)))}]

    return [{"prompt": turn("user", 400), "completion": turn("assistant", 1200)} for _ in range(count)]


def verdict(results: dict[str, Figures], device: torch.device) -> str:
    peak = peak_flops(device, "bf16-mixed")
    theirs = {name: results[name]["later_seconds"] for name in (DEFAULTS, BEST) if name in results}
    lines = ["", "Over the later half of the steps; the targets are 50% model FLOP utilisation and 2x TRL."]
    for name in (name for name in (OURS, *VARIANTS) if name in results):
        seconds, flops = results[name]["later_seconds"], results[name]["later_flops"]
        utilisation = f"{flops / seconds / peak:.0%} utilisation" if peak else "no known peak"
        speeds = [f"{taken / seconds:.2f}x {other}" for other, taken in theirs.items()]
        lines.append(f"{name}: {', '.join([utilisation, *speeds])}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="only the benchmark, on a CPU and in miniature")
    device = "cpu" if parser.parse_args().rehearse else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here. --rehearse tries the benchmark on a CPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    failed = device == "cuda" and subprocess.call([sys.executable, "-m", "pytest", "-m", "gpu", "-n", "0"], cwd=ROOT)
    with tempfile.TemporaryDirectory(prefix="lit-llm-card-") as scratch:
        model, results = Path(scratch, "model"), Path(scratch, "results.json")
        write_model(model, device)
        rows = write_rows(random_rows(256 if device == "cuda" else 16), Path(scratch))
        race = ["sft-long", "--model", model, "--data", rows, "--device", device, "--results", results]
        benchmark = [sys.executable, ROOT / "scripts/benchmark.py", *race, "--contestants"]
        variants = [COMPILED, *[LIGER] * bool(find_spec("liger_kernel"))] if device == "cuda" else []
        for contestant in (*CONTESTANTS, *variants):  # one at a time, so that one which fails loses no other's figures
            failed = subprocess.call([*benchmark, contestant], stdout=subprocess.DEVNULL) or failed
        subprocess.run(benchmark, check=True)
        entries = json.loads(results.read_text())["sft-long"] if results.exists() else {}
    print(verdict({name: entry["figures"] for name, entry in entries.items()}, torch.device(device)))
    sys.exit(failed)


if __name__ == "__main__":
    main()
