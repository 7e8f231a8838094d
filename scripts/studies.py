"""Measure lit-llm against itself, and print Markdown tables.

    python scripts/studies.py rotation bytes --data alpaca.json

Each run is a `lit-llm fit` in a process of its own, with no checkpoint and no export. Times are those of its steps,
and memory is the first rank's peak resident size, both as it logs them to TensorBoard.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import distillation, features, predict, preferences, quality, scaling, startup, tunings
from benchmarks.commands import Bench
from benchmarks.workloads import read_rows

from lit_llm.errors import UserError

STUDIES = {
    "rotation": tunings.short_rows,
    "bytes": tunings.device_bytes,
    "quality": quality.quality,
    "estimate": tunings.memory_estimate,
    "strategies": scaling.memory_per_rank,
    "balance": scaling.balance,
    "long": scaling.long_sequences,
    "features": features.sharing,
    "distillation": distillation.held_out,
    "startup": startup.before_the_first_step,
    "predict": predict.against_a_loop,
    "preferences": preferences.held_out,
}
ON_SAMPLES = {"preferences"}  # which bring their own rows


def main() -> None:
    listed = "".join(f"\n  {name:<14}{(study.__doc__ or '').splitlines()[0]}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"studies:{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="+", choices=STUDIES, metavar="study")
    parser.add_argument("--data", help="a file or hub data set of SFT rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--results", type=Path, help="a folder that keeps quality's runs, so that it can be resumed")
    args = parser.parse_args()
    if not args.data and not ON_SAMPLES.issuperset(args.studies):
        parser.error("these studies need --data")
    rows = read_rows(args.data, pairs=False) if args.data else []
    for name in args.studies:
        with tempfile.TemporaryDirectory(prefix="lit-llm-study-") as folder:
            bench = Bench(args.model, args.data, rows, Path(folder), args.results or Path(folder))
            print(f"\n{STUDIES[name](bench)}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
