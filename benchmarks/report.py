"""The verdicts as Markdown tables, and the all-reduce figures as a plot."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.cases import FLASHINFER, MOE, WIDTH_OF
from benchmarks.results import Key, Results
from benchmarks.targets import Verdict, verdicts
from torch_mscc._bench.contenders import OURS
from torch_mscc._bench.peers import KINDS
from torch_mscc._units import spell_bytes

PLOTTED = {"all_reduce": "GPU, in a graph", "cpu": "CPU"}


def _figure(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _case(key: Key) -> str:
    if key.op == "decode":
        return f"batch {key.size}"
    if key.op == MOE:
        return f"{key.size:,} token{'s' * (key.size > 1)}"
    if key.op in WIDTH_OF:
        return f"{key.size:,} × {WIDTH_OF[key.op]:,}"
    size = spell_bytes(key.size) if key.size else ""
    return size if key.op == "all_reduce" else f"{key.op} {size}".strip()


def _judgement(verdict: Verdict) -> str:
    if verdict.ratio is None:
        return ""
    missed = "" if verdict.met else ", **NOT met**"
    target = f" ({verdict.target.limit:g}{missed})" if math.isfinite(verdict.target.limit) else ""
    return f"{verdict.ratio:.{3 if verdict.ratio < 0.1 else 2}f}{target}"


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(own: Sequence[Verdict]) -> list[str]:
    """A row for each case: each contender's time, and then a ratio for each of its targets."""
    rows: dict[Key, list[Verdict]] = {}
    for verdict in sorted(own, key=lambda v: (v.key.op, v.key.ranks, v.key.size)):
        rows.setdefault(verdict.key, []).append(verdict)
    peers = list(dict.fromkeys(kind for verdict in own for kind in verdict.theirs))
    widest = max(rows.values(), key=len)
    against = (v.target.yardsticks for v in widest)
    ratios = [
        f"Ratio to {each[0]}" if len(each) == 1 < len(widest) else "Ratio" for each in against
    ]
    headings = ["Ranks", "Case", own[0].target.subject, *peers, *ratios]
    lines = [_line(headings), "|---:" * len(headings) + "|"]
    for key, judged in rows.items():
        times = {kind: time for verdict in judged for kind, time in verdict.theirs.items()}
        cells = [_figure(judged[0].ours) if judged[0].ours else "**no figure**"]
        cells += [_figure(times[kind]) if kind in times else "" for kind in peers]
        cells += [*map(_judgement, judged), *[""] * (len(widest) - len(judged))]
        lines.append(_line([key.ranks, _case(key), *cells]))
    return lines


def markdown(results: Results) -> str:
    found = verdicts(results)
    lines = [
        "; ".join(f"{name}: {value}" for name, value in results.setup.items()),
        "",
        "Times are in µs. A ratio is ours over the fastest peer's, with its target in brackets.",
    ]
    for table in dict.fromkeys(verdict.target.table for verdict in found):
        lines += ["", f"### {table}", "", *_table([v for v in found if v.target.table == table])]
    count = [verdict.met for verdict in found if math.isfinite(verdict.target.limit)].count
    lines += ["", f"{count(True)} met, {count(False)} NOT met, {count(None)} not judged.", ""]
    return "\n".join(lines + [f"- {note}" for note in dict.fromkeys(results.notes)])


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = sorted({(key.part, key.ranks) for key in results.times if key.part in PLOTTED})
    if not panels:
        return
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(4.4 * columns, 3.6 * rows), layout="constrained")
    for number, (part, ranks) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        series = {k.size: t for k, t in results.times.items() if (k.part, k.ranks) == (part, ranks)}
        for colour, kind in enumerate((OURS, *KINDS["cuda"], FLASHINFER, *KINDS["cpu"])):
            if sizes := sorted(size for size, times in series.items() if kind in times):
                axes.loglog(
                    sizes, [series[size][kind] for size in sizes], f"C{colour}o-", label=kind
                )
        axes.set(title=f"all_reduce, {PLOTTED[part]}, {ranks} ranks", ylabel="time (µs)")
        axes.set_xticks(list(series), list(map(spell_bytes, series)), rotation=45)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
