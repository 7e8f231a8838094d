"""The figures, as Markdown."""

from importlib.metadata import version

from benchmarks.jobs import CORES, ENTRANTS, OURS, VARIANTS, Figures


def heading(model: str, device: str) -> str:
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "trl"))
    return f"{model} on {device}, {CORES} cores; {versions}"


def training(title: str, results: dict[str, Figures]) -> str:
    entrants = {name: results[name] for name in ENTRANTS if name in results}
    columns = ["contestant", "seconds", "tokens/s", "of the limit", "lit-llm's speed", "peak GB", "lit-llm's memory"]
    rows, ours = [], results.get(OURS)
    limit = ours and ours["flops"] / ours["product_rate"]
    for name, figures in entrants.items():
        speed, memory = _ratios(name, results)
        seconds, peak, loss = figures["seconds"], figures["memory_gb"], figures["last_loss"]
        rate = f"{results.get(OURS, figures)['tokens'] / seconds:,.0f}"
        share = f"{limit / seconds:.0%}" if limit else ""
        rows.append([name, f"{seconds:.1f}", rate, share, speed, f"{peak:.2f}", memory, f"{loss:.4f}"])
    notes = []
    if ours:
        notes.append(f"The limit is {limit:.1f} s, at the best rate of {ours['product_rate'] / 1e9:,.0f} GFLOP/s.")
    if ours and (mean := ours.get("mean_product_rate")):
        reached = ours["flops"] / mean / ours["seconds"]
        notes.append(f"At the mean rate of {mean / 1e9:,.0f}, lit-llm reaches {reached:.0%} of it.")
    if results.keys() & VARIANTS:  # which compile in their first step
        later = [f"{name} {one['later_seconds']:.1f} s" for name, one in entrants.items() if "later_seconds" in one]
        notes.append(f"The later half of the steps: {', '.join(later)}.")
    notes += [f"{name} was fastest with {one['settings']}." for name, one in entrants.items() if "trials" in one]
    return section(title, [*columns, "last loss"], rows, [count_agreement(entrants), *notes])


def preparation(count: int, results: dict[str, Figures]) -> str:
    entrants = {name: results[name] for name in ENTRANTS if name in results}
    rows = []
    for name, figures in entrants.items():
        seconds, (speed, _) = figures["seconds"], _ratios(name, results)
        rows.append([name, f"{seconds:.1f}", f"{count / seconds:,.0f}", speed, f"{figures['memory_gb']:.2f}"])
    notes = [_agreement({name: f"{figures['rows']:,} rows kept" for name, figures in entrants.items()})]
    if results.keys() >= {"again", "imports"}:
        again, imports = results["again"]["process_seconds"], results["imports"]["process_seconds"]
        notes.append(f"A second start takes {again:.1f} s, {again - imports:+.1f} s on the imports' {imports:.1f} s.")
    if tenfold := results.get("tenfold"):
        seconds, times = tenfold["seconds"], tenfold["seconds"] / results[OURS]["seconds"]
        notes.append(f"{10 * count:,} rows take {seconds:.1f} s ({times:.1f}x) and {tenfold['memory_gb']:.2f} GB.")
    columns = ["contestant", "seconds", "rows/s", "lit-llm's speed", "peak GB"]
    return section(f"preparation: {count:,} rows", columns, rows, notes)


def _ratios(name: str, results: dict[str, Figures]) -> tuple[str, str]:
    """lit-llm's speed and memory, relative to this contestant's."""
    if name == OURS or OURS not in results:
        return "", ""
    ours, theirs = results[OURS], results[name]
    return f"{theirs['seconds'] / ours['seconds']:.2f}x", f"{ours['memory_gb'] / theirs['memory_gb']:.0%}"


def count_agreement(entrants: dict[str, Figures]) -> str:
    counts = "{steps} steps, {tokens:,} tokens, {scored:,} target tokens"
    return _agreement({name: counts.format(**figures) for name, figures in entrants.items()})


def _agreement(counts: dict[str, str]) -> str:
    if len(counts) > 1 and len(set(counts.values())) == 1:
        return f"The counts agree: {next(iter(counts.values()))}."
    each = "; ".join(f"{name}: {count}" for name, count in counts.items()) or "Nothing has been measured"
    return f"**The counts differ, so the comparison is not fair.** {each}." if len(counts) > 1 else f"{each}."


def section(title: str, columns: list[str], rows: list[list[str]], notes: list[str]) -> str:
    alignment = ["---", *["---:"] * (len(columns) - 1)]
    table = [f"| {' | '.join(cells)} |" for cells in (columns, alignment, *rows)]
    return "\n".join([f"### {title}", "", *table, "", *notes])
