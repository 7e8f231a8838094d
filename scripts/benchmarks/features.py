"""What sharing saves on pairs about videos."""

import torch
from transformers import AutoTokenizer

from benchmarks.commands import Bench
from benchmarks.tables import section
from lit_llm import PreferenceData
from lit_llm.data.packing import Packer


def _chain(start: int) -> list[dict[str, str]]:
    turns = f"From {start:02} to {start + 20}.", "What happens then?", f"A man walks {start} steps to the door."
    return [
        {"role": role, "content": text} for role, text in zip(("assistant", "user", "assistant"), turns, strict=True)
    ]


def sharing(bench: Bench) -> str:
    """Tokens computed and time per pair, for two-turn chains about 100 frames."""
    torch.save({f"clip{n}": torch.randn(100, 768) for n in range(4)}, clips := bench.folder / "clips.pth")
    prompts = ["<video>\nWhen does the first event happen?", "<video>\nWhen does the last event happen?"]
    pairs = [
        {"vid": f"clip{n // 2}", "prompt": prompts[n % 2], "chosen": _chain(n), "rejected": _chain(n + 30)}
        for n in range(8)
    ]
    file = bench.file("pairs", pairs)
    data = PreferenceData(file, features=clips, chat_template="vicuna_v1")
    train = data.prepare(AutoTokenizer.from_pretrained(bench.model)).splits["train"]
    arguments = (
        f"--model DPOModule --model.tuning LoRA --data PreferenceData --data.sources {file} --data.features {clips}"
    )
    rows = []
    for share in (True, False):
        run = bench.fit(
            f"{arguments} --data.chat_template vicuna_v1 --data.micro_batch_tokens 1024 --data.share_prefixes {share}"
        )
        computed = len(Packer(share).pack([train[index] for index in range(len(train))]).input_ids)
        rows.append(
            ["on" if share else "off", f"{computed / 8:.0f}", f"{train.lengths.mean() / run.tokens_per_second:.2f}"]
        )
    title = "features: LoRA on 8 pairs, two for each video, without the reference pass"
    return section(title, ["sharing", "tokens computed a pair", "seconds a pair"], rows, [])
