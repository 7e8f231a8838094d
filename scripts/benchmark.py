"""Race lit-llm against TRL on the same rows, and print Markdown tables of speed and memory.

    python scripts/benchmark.py --data alpaca.json --pairs pairs.json --results results.json
    python scripts/benchmark.py dpo --pairs pairs.json --results results.json --contestants lit-llm

Contestants
  lit-llm       its defaults, in a stock Lightning Trainer
  trl-defaults  batches of 8 with gradient checkpointing; prepares data in one process
  trl-best      no checkpointing, and on a CPU one row a batch; the reference's log-probs precomputed if there are
                several epochs; prepares data on all cores

Method
  Each run has a process and an empty cache of its own. All get the same conversational prompt/completion rows (or
  prompt/chosen/rejected) in the same order and steps, fp32 on a CPU and bf16-mixed on a GPU, AdamW at one constant
  rate, and clipping at 1. LoRA is r=8 on all linear layers. TRL also scores whatever a template puts after the end
  token, usually a newline, so that is cut from its rows. Each contestant counts its own tokens and scored tokens, and
  the tables say whether the counts agree. The last step's loss shows that all did the same work.

  Training is timed from the start of the first step to the end of the last, with DPO's reference pass wherever it
  occurs, and without imports, loading, tokenising or saving. Tokens are the examples' own, before padding and
  sharing. Memory is the process's peak resident size, or on a GPU the peak that torch allocated.

  The limit is the matrix work that the steps' distinct tokens need, with one pass of DPO's reference, divided by the
  best rate that the machine reaches on large square matrices.

  Preparation is timed from a JSON Lines file to tokenised rows. Its rows are those of --data, repeated with a number
  added to each prompt so that all differ. Its memory is the peak proportional set size of the whole process tree,
  sampled five times a second. The second start and the bare imports are timed as whole processes.

  The chosen contestants always run. The others' figures come from --results, if they were measured on the same rows
  with the same settings and number of cores. TRL's defaults take a quarter of an hour an epoch of DPO on two cores.
"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import tables
from benchmarks.jobs import CONTESTANTS, OURS, Job, Results, run
from benchmarks.workloads import PREPARATION, WORKLOADS, numbered, read_rows, write_rows

from lit_llm.errors import UserError


def race_training(name: str, args: argparse.Namespace, results: Results, folder: Path) -> str:
    workload = WORKLOADS[name]
    rows = workload.select(read_rows(args.pairs if workload.pairs else args.data, pairs=workload.pairs))
    if not rows:
        raise UserError(f"{name}: no row suits this workload ({workload.title})")
    task = "dpo" if workload.pairs else "sft"
    job = Job(
        task, args.model, write_rows(rows, folder), args.device, workload.step_size, workload.epochs, workload.lora
    )
    for contestant in args.contestants:
        results.keep(name, contestant, job, run(replace(job, contestant=contestant), folder / contestant))
    return tables.training(f"{name}: {workload.title}; {len(rows)} rows", results.of(name, job))


def race_preparation(args: argparse.Namespace, results: Results, folder: Path) -> str:
    rows, count = read_rows(args.data, pairs=False), args.preparation_rows
    job = Job("prepare", args.model, write_rows(numbered(rows, count), folder), "cpu")
    for contestant in args.contestants:
        results.keep(PREPARATION, contestant, job, run(replace(job, contestant=contestant), folder / contestant))
    if OURS in args.contestants:
        results.keep(PREPARATION, "imports", job, run(replace(job, task="import"), folder / "imports"))
        results.keep(PREPARATION, "again", job, run(job, folder / OURS))
        tenfold = replace(job, rows=write_rows(numbered(rows, 10 * count), folder / "tenfold"))
        results.keep(PREPARATION, "tenfold", job, run(tenfold, folder / "tenfold"))
    return tables.preparation(count, results.of(PREPARATION, job))


def parse_arguments() -> argparse.Namespace:
    titles = "".join(f"\n  {name:<19}{workload.title}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"workloads:{titles}\n  {PREPARATION:<19}reading and tokenising, a second start, and ten times the rows",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", help="by default, all that the given rows allow")
    parser.add_argument("--data", help="a file or hub data set of SFT rows")
    parser.add_argument("--pairs", help="a file or hub data set of preference pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--contestants", nargs="*", choices=CONTESTANTS, default=CONTESTANTS, help="none: only print --results"
    )
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the figures between calls")
    parser.add_argument("--preparation-rows", type=int, default=80_000)
    args = parser.parse_args()

    needs = {name: "pairs" if workload.pairs else "data" for name, workload in WORKLOADS.items()}
    needs[PREPARATION] = "data"
    usual = [name for name, option in needs.items() if getattr(args, option)]
    args.workloads = args.workloads or [name for name in usual if name != "sft-long" or args.device == "cuda"]
    if not args.workloads:
        parser.error("give --data, --pairs or both")
    for name in args.workloads:
        if name not in needs:
            parser.error(f"{name} is not one of the workloads: {', '.join(needs)}")
        if not getattr(args, needs[name]):
            parser.error(f"{name} needs --{needs[name]}")
    return args


def main() -> None:
    args = parse_arguments()
    results = Results(args.results)
    print(tables.heading(args.model, args.device))
    for name in args.workloads:
        with tempfile.TemporaryDirectory(prefix="lit-llm-benchmark-") as folder:
            if name == PREPARATION:
                table = race_preparation(args, results, Path(folder))
            else:
                table = race_training(name, args, results, Path(folder))
        print(f"\n{table}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
