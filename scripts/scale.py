"""Measure the data code on large inputs, and print a Markdown table.

    python scripts/scale.py --data alpaca.json --baseline 4802d49 --folder scale-inputs
    python scripts/scale.py step line --data alpaca.json

The inputs are made from the rows of --data. Each measurement has a process of its own. Its time leaves out the imports
and loading the tokenizer, and its memory includes them. That is the peak resident size, or for `preparation` the peak
proportional set size of the whole process tree, sampled five times a second.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import baseline, large_inputs
from benchmarks.jobs import CORES
from benchmarks.tables import section
from benchmarks.workloads import read_rows

from lit_llm.errors import UserError

BENCHMARKS = {
    "start": large_inputs.cached_start,
    "preparation": large_inputs.preparation,
    "text": large_inputs.text_file,
    "step": large_inputs.large_step,
    "line": large_inputs.long_line,
}


def parse_arguments() -> argparse.Namespace:
    listed = "".join(f"\n  {name:<13}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"benchmarks:{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="*", help="by default, all")
    parser.add_argument("--data", required=True, help="a file or hub data set of SFT rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--baseline", metavar="COMMIT", help="race the preparation against lit-llm at this commit")
    parser.add_argument("--folder", type=Path, help="keeps the inputs, and the cache of `start`, for the next call")
    parser.add_argument("--share", type=float, default=1, help="of each input's full size, for a rehearsal")
    args = parser.parse_args()
    args.benchmarks = args.benchmarks or list(BENCHMARKS)
    for name in set(args.benchmarks) - set(BENCHMARKS):
        parser.error(f"{name} is not one of the benchmarks: {', '.join(BENCHMARKS)}")
    if args.baseline and "preparation" not in args.benchmarks:
        parser.error("--baseline applies only to preparation")
    if args.share <= 0:
        parser.error("--share must be above 0")
    return args


def main() -> None:
    args = parse_arguments()
    with ExitStack() as stack:
        folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lit-llm-scale-")))
        earlier = stack.enter_context(baseline.checked_out(args.baseline)) if args.baseline else None
        setup = large_inputs.Setup(
            args.model, read_rows(args.data, pairs=False), folder.absolute(), args.share, earlier
        )
        rows = [row for name in args.benchmarks for row in BENCHMARKS[name](setup)]
    print(
        section(f"large inputs: {args.model}, {CORES} cores", ["work", "seconds", "CPU seconds", "peak GB"], rows, [])
    )


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
