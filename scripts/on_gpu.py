"""Test lit-llm on one GPU and benchmark it against TRL, in short pieces that need no network.

    python scripts/on_gpu.py --list
    python scripts/on_gpu.py sft rates verdict --total 540 --output results
    python scripts/on_gpu.py all --rehearse --output rehearsal

Each piece is stopped at its time limit. It writes PIECE.json after each of its runs, and adds to log.txt as it goes.
`verdict` prints tables from all such files in --output and the folders below it. See docs/gpu-suite.md.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import Figures, environment_for
from gpu_suite import verdict
from gpu_suite.pieces import PIECES
from gpu_suite.runner import Runner, SuiteOptions

VERDICT = "verdict"


def listing() -> str:
    lines = [f"{name:<15}{piece.seconds / 60:>3.1f} min  {piece.title}" for name, piece in PIECES.items()]
    return "\n".join([*lines, f"{VERDICT:<24}tables and targets, from the other pieces' files; needs no GPU"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pieces", nargs="*", help="names from --list, or all")
    parser.add_argument("--list", action="store_true", help="list the pieces in order of value, with their time limits")
    parser.add_argument("--output", type=Path, help="the folder for the figures and the log")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, in miniature")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="another time limit for each piece")
    parser.add_argument("--total", type=float, default=math.inf, metavar="SECONDS", help="a limit for the whole call")
    parser.add_argument("--gpu", default="H100", help="the GPU that `forecast` is for (default: %(default)s)")
    parser.add_argument("-k", dest="keywords", default="", help="for `tests`, pytest's -k; for `recipes`, a name")
    parser.add_argument(
        "--models",
        type=Path,
        default=Path.home() / ".cache/lit-llm/gpu-suite",
        help="where the random model, of 6 GB, is kept between calls (default: %(default)s)",
    )
    args = parser.parse_args()
    if args.list:
        print(listing())
        parser.exit()
    if args.pieces == ["all"]:
        args.pieces = [*PIECES, VERDICT]
    if not args.pieces or not set(args.pieces) <= {*PIECES, VERDICT}:
        parser.error(f"give all, or some of these pieces: {', '.join(PIECES)}, {VERDICT}")
    if args.keywords and not {"tests", "recipes"} & set(args.pieces):
        parser.error("-k needs the piece `tests` or `recipes`, among which it chooses")
    if not args.output:
        parser.error("give --output, a folder for the figures and the log")
    if not (args.total > 0 and (args.limit is None or args.limit > 0)):
        parser.error("--limit and --total must be above 0")
    return args


def describe_machine(device: str, scratch: Path) -> Figures:
    command = [sys.executable, "-m", "gpu_suite.machine", device]
    finished = subprocess.run(command, env=environment_for(device, scratch), stdout=subprocess.PIPE, timeout=120)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)


def run_pieces(names: list[str], args: argparse.Namespace, scratch: Path) -> bool:
    """Whether every run of every piece succeeded."""
    end_of_call = time.monotonic() + args.total
    options = SuiteOptions(
        output=args.output,
        models=args.models,
        rehearse=args.rehearse,
        gpu=args.gpu,
        keywords=args.keywords,
    )
    needs_gpu = any(PIECES[name].needs_gpu for name in names)
    machine = describe_machine(options.device, scratch) if needs_gpu else None
    succeeded = True
    for name in names:
        args.output.mkdir(parents=True, exist_ok=True)
        piece = PIECES[name]
        deadline = min(time.monotonic() + (args.limit or piece.seconds), end_of_call)
        runner = Runner(name, deadline, options, scratch, machine)
        piece.run(runner)
        succeeded = succeeded and not runner.failed
    return succeeded


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="lit-llm-gpu-") as scratch:
        succeeded = run_pieces([name for name in args.pieces if name != VERDICT], args, Path(scratch))
    if VERDICT in args.pieces:
        runs = verdict.read(args.output)
        if not runs:
            sys.exit(f"{args.output} has no figures. Run a piece with this --output first.")
        print(f"\n{verdict.verdict(runs)}")
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
