"""Convert each config in a folder of Axolotl's, pass the results to `fit --print_config`, and count the outcomes.

pip download axolotl --no-deps --no-binary :all: && tar xf axolotl-*.tar.gz
python scripts/axolotl_examples.py axolotl-*/examples
"""

import io
import sys
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from lit_llm.axolotl.convert import convert
from lit_llm.axolotl.writing import config_text
from lit_llm.cli.main import main


def passes_print_config(text: str) -> bool:
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        path = Path(folder, "config.yaml")
        path.write_text(text, encoding="utf-8")
        try:
            return main(["fit", f"--config={path}", "--print_config"]) == 0
        except SystemExit as ending:
            return not ending.code


def count(folder: Path) -> None:
    outcomes: Counter[str] = Counter()
    features: Counter[str] = Counter()
    for path in sorted(folder.rglob("*.y*ml")):
        given = yaml.safe_load(path.read_bytes())
        if "base_model" not in given:
            outcomes["no config for training"] += 1
            continue
        conversion = convert(given)
        if conversion.refused:
            outcomes["refused"] += 1
            features[next(iter(conversion.refused))] += 1
        elif passes_print_config(config_text(conversion, path.name)):
            outcomes["converted, and passes --print_config"] += 1
        else:
            outcomes[f"converted, but fails --print_config: {path}"] += 1
    for title, counts in (("Outcomes", outcomes), ("The first missing feature of each refused config", features)):
        print(f"{title}:", *(f"{number:5}  {what}" for what, number in counts.most_common()), sep="\n")


if __name__ == "__main__":
    count(Path(sys.argv[1]))
