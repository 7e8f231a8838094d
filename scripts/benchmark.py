"""Benchmark lit-llm against TRL and others on the same rows, and print Markdown tables of speed and memory.

    python scripts/benchmark.py --data alpaca.json --pairs pairs.json --results results.json
    python scripts/benchmark.py dpo --pairs pairs.json --results results.json --contestants lit-llm
    python scripts/benchmark.py sft --data alpaca.json --rival axolotl=envs/axolotl/bin/python
    python scripts/benchmark.py sft --data alpaca.json --contestants lit-llm --baseline HEAD~10 --repeats 3

Contestants
  lit-llm       its defaults, in a stock Lightning Trainer
  trl-defaults  batches of 8 with gradient checkpointing; prepares data in one process
  trl-best      on a CPU, one row a batch and no checkpointing; on a GPU, padding-free SFT, Liger's kernels, LoRA's base
                in bf16, and the fastest batch size with or without checkpointing; the reference's log-probs
                precomputed if there are several epochs; prepares data on all cores. Its KTO needs two rows a batch.
                Its distillation is GKDTrainer with lmbda=0 and beta=0, which is handed the rows as tokens

  These run only if named in --contestants:
  lit-llm-compile, lit-llm-liger, lit-llm-plain
                lit-llm with torch.compile, Liger's kernels, or the model's own code
  trl-pure-bf16 on a GPU, trl-best with bf16 weights and moments, in which small updates are lost

Baseline
  --baseline compares lit-llm with the lit_llm package of an earlier commit, on the training workloads. Each of
  --repeats rounds runs both, and they take turns to go first. A second table gives the ratio of the median times and
  the range of the rounds' own ratios. The first table, and --results, get the present code's median run.

Rivals
  These conflict with lit-llm's dependencies. Give each a virtual environment with the same torch as lit-llm's, install
  it there with pip, and name that environment's Python with --rival.

  axolotl       pip install axolotl==0.19.0
                No packing, which would change the steps, and no padding. Its LoRA kernels need a GPU. With one
                row a batch it averages the loss per row and not per token, so its last loss differs.
  torchtune     pip install torchtune==0.6.1 torchao==0.10.0
                Its single-device recipes, for Llama models with plain RoPE, and the unchunked loss. Its DPO cannot
                clip. It drops a last step that is not full.
  litgpt        pip install litgpt==0.5.13 "tokenizers<1"
                For the models that it knows by name. It has no DPO and no clipping, averages the loss per row and not
                per token, and trains tied embeddings as two matrices, so its last loss differs. It drops a last step
                that is not full. It has no constant rate, so its schedule is replaced.

  All run offline with telemetry off, for one epoch on a CPU: one row a batch, fused AdamW, and neither checkpointing
  nor compiling. They are handed the rows as tokens, and need the weights in one model.safetensors.

Method
  Each run has a process and an empty cache of its own. All get the same conversational prompt/completion rows (or
  prompt/chosen/rejected) in the same order and steps, fp32 on a CPU and bf16-mixed on a GPU, AdamW at one constant
  rate, and clipping at 1. LoRA is r=8 on all linear layers. TRL also scores whatever a template puts after the end
  token, usually a newline, so that is cut from its rows. Each contestant counts its own tokens and target tokens, and
  the tables say whether the counts agree. The last step's loss shows that all did the same work. Two
  losses differ by definition: TRL's ORPO has the prompts in its cross-entropy, and its KTO a baseline for each batch.

  Training is timed from the start of the first step to the end of the last, with the reference pass wherever it
  occurs, and without imports, loading, tokenising or saving. Tokens are the examples' own, before padding and
  sharing. Memory is the process's peak resident size, or on a GPU the peak that torch allocated.

  The limit is the matrix work that the steps' distinct tokens need, with the reference or teacher, divided by the
  machine's best rate on large square matrices during lit-llm's run: four matmuls before the first step and, on a CPU,
  after each step, outside its time. A shared machine does not keep that rate up, so the mean is given too.

  Preparation is timed from a JSON Lines file to tokenised rows. Its rows are those of --data, repeated with a number
  added to each prompt so that all differ. Its memory is the peak proportional set size of the whole process tree,
  sampled five times a second. The second start and the bare imports are timed as whole processes.

  The chosen contestants always run. The others' figures come from --results, if they were measured on the same rows
  with the same settings and number of cores. TRL's defaults take a quarter of an hour an epoch of DPO on two cores.
"""

import argparse
import shutil
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from benchmarks import baseline, rivals, tables
from benchmarks.jobs import CONTESTANTS, OURS, PURE_BF16, RIVALS, VARIANTS, Job, Results, run
from benchmarks.workloads import PREPARATION, WORKLOADS, numbered, read_rows, write_rows

from lit_llm.errors import UserError


def race(name: str, job: Job, args: argparse.Namespace, results: Results, folder: Path) -> None:
    for contestant in args.contestants:
        if contestant == OURS and args.baseline and name != PREPARATION:
            continue  # it runs in turns with the baseline
        results.keep(name, contestant, job, run(replace(job, contestant=contestant), folder / contestant))
    for rival, python in args.rival:
        theirs = replace(job, contestant=rival)
        if obstacle := rivals.obstacle(theirs):
            print(f"{rival} skips {name}: {obstacle}", file=sys.stderr)
        else:
            results.keep(name, rival, job, run(rivals.tokenised(theirs), folder / rival, python))


def race_training(
    name: str, args: argparse.Namespace, results: Results, folder: Path, earlier: baseline.Baseline | None
) -> str:
    workload = WORKLOADS[name]
    rows = workload.select(read_rows(args.pairs if workload.pairs else args.data, pairs=workload.pairs))
    if not rows:
        raise UserError(f"{name}: no row suits this workload ({workload.title})")
    task = workload.task or ("dpo" if workload.pairs else "sft")
    model = workload.write_model(args.model, folder) if workload.write_model else args.model
    job = Job(task, model, write_rows(rows, folder), args.device, workload.step_size, workload.epochs, workload.lora)
    if task == "distill":
        job = replace(job, teacher=args.teacher)
    comparisons = []
    if earlier:
        runs = baseline.race(job, earlier, args.repeats, folder)
        results.keep(name, OURS, job, baseline.median_run(runs[OURS]))
        comparisons.append(baseline.table(name, earlier.commit, runs))
    race(name, job, args, results, folder)
    table = tables.training(f"{name}: {workload.title}; {len(rows)} rows", results.of(name, job))
    return "\n\n".join([table, *comparisons])


def race_preparation(args: argparse.Namespace, results: Results, folder: Path) -> str:
    rows, count = read_rows(args.data, pairs=False), args.preparation_rows
    job = Job("prepare", args.model, write_rows(numbered(rows, count), folder), "cpu")
    race(PREPARATION, job, args, results, folder)
    if OURS in args.contestants:
        results.keep(PREPARATION, "imports", job, run(replace(job, task="import"), folder / "imports"))
        results.keep(PREPARATION, "again", job, run(job, folder / OURS))
        tenfold = replace(job, rows=write_rows(numbered(rows, 10 * count), folder / "tenfold"))
        results.keep(PREPARATION, "tenfold", job, run(tenfold, folder / "tenfold"))
    return tables.preparation(count, results.of(PREPARATION, job))


def rival_and_python(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in RIVALS or not python:
        raise argparse.ArgumentTypeError(f"give NAME=PYTHON, where NAME is one of {', '.join(RIVALS)}")
    if not (found := shutil.which(Path(python).expanduser())):
        raise argparse.ArgumentTypeError(f"{python} is not a program")
    return name, str(found)


def parse_arguments() -> argparse.Namespace:
    titles = "".join(f"\n  {name:<23}{workload.title}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"workloads:{titles}\n  {PREPARATION:<23}reading and tokenising, a second start, and ten times the rows",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", help="by default, all that the given rows allow")
    parser.add_argument("--data", help="a file or hub data set of SFT rows")
    parser.add_argument("--pairs", help="a file or hub data set of preference pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for distill")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--contestants",
        nargs="*",
        choices=[*CONTESTANTS, *VARIANTS, PURE_BF16],
        default=CONTESTANTS,
        help="none: only run any --rival, and print --results",
    )
    parser.add_argument(
        "--rival",
        action="append",
        default=[],
        type=rival_and_python,
        metavar="NAME=PYTHON",
        help=f"also run one of {', '.join(RIVALS)}; may be repeated",
    )
    parser.add_argument("--results", type=Path, help="a JSON file that keeps the figures between calls")
    parser.add_argument("--preparation-rows", type=int, default=80_000)
    parser.add_argument("--baseline", metavar="COMMIT", help="also run lit-llm as it was at this commit")
    parser.add_argument("--repeats", type=int, metavar="N", help="rounds against the baseline; by default 3")
    args = parser.parse_args()

    if PURE_BF16 in args.contestants and args.device != "cuda":
        parser.error(f"{PURE_BF16} needs --device cuda")
    if args.repeats is None:
        args.repeats = 3
    elif not args.baseline or args.repeats < 1:
        parser.error("--repeats needs --baseline, and must be at least 1")
    if args.baseline and (OURS not in args.contestants or args.workloads == [PREPARATION]):
        parser.error(f"--baseline needs {OURS} among the contestants, and a workload that trains")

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
    with baseline.checked_out(args.baseline) if args.baseline else nullcontext() as earlier:
        for name in args.workloads:
            with tempfile.TemporaryDirectory(prefix="lit-llm-benchmark-") as folder:
                if name == PREPARATION:
                    table = race_preparation(args, results, Path(folder))
                else:
                    table = race_training(name, args, results, Path(folder), earlier)
            print(f"\n{table}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
