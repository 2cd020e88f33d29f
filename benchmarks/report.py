"""The verdicts as Markdown tables, and the all-reduce figures as a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.results import Results
from benchmarks.targets import CEILING, COPY, COPY_SHARE, Verdict, verdicts
from torch_mscc._bench.contenders import OURS
from torch_mscc._units import spell_bytes

MARKS = {"NCCL": "N", "NCCL window": "W", "torch symmetric": "S", "gloo": "G", "Open MPI": "M"}
PLOTTED = {"all_reduce": "GPU, in a graph", "cpu": "CPU"}


def _figure(microseconds: float) -> str:
    return f"{microseconds:,.{2 if microseconds < 10 else 1 if microseconds < 100 else 0}f}"


def _heading(verdict: Verdict) -> str:
    key, target = verdict.key, verdict.target
    names = {"decode": f"batch {key.size}", "startup": "start-up"}
    names |= {"train": "step", "train_expandable": "step"}
    goal = f"≥ {COPY_SHARE:.0%}" if COPY in target.yardsticks else f"≤ {target.limit:g}"
    return f"{names.get(key.part) or spell_bytes(key.size)} ({goal})"


def _cell(verdict: Verdict) -> str:
    if verdict.ours is None:
        return "**no figure**"
    if verdict.theirs is None or verdict.ratio is None:
        return _figure(verdict.ours)
    mark = {**MARKS, CEILING: "allowed"}.get(str(verdict.yardstick), verdict.yardstick)
    ratio = f"{1 / verdict.ratio:.1%}" if verdict.yardstick == COPY else f"{verdict.ratio:#.2g}"
    outcome = "met" if verdict.met else "**NOT met**"
    return f"{_figure(verdict.ours)} / {_figure(verdict.theirs)} {mark} = {ratio} {outcome}"


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(own: Sequence[Verdict]) -> list[str]:
    headings = {v.key.size: _heading(v) for v in sorted(own, key=lambda v: v.key.size)}
    cells = {(v.key.op, v.key.ranks, v.key.size): _cell(v) for v in own}
    lines = [_line(["", "Ranks", *headings.values()]), "|---" * (len(headings) + 2) + "|"]
    for op, ranks in sorted({(v.key.op, v.key.ranks) for v in own}):
        lines.append(_line([op, ranks, *(cells.get((op, ranks, size), "") for size in headings)]))
    return lines


def markdown(results: Results) -> str:
    found = verdicts(results)
    legend = ", ".join(f"{mark}: {kind}" for kind, mark in MARKS.items())
    lines = [
        "; ".join(f"{name}: {value}" for name, value in results.setup.items()),
        "",
        f"A cell is our µs / the peer's µs = their ratio; its heading has the target. {legend}.",
    ]
    for table in dict.fromkeys(verdict.target.table for verdict in found):
        lines += ["", f"### {table}", "", *_table([v for v in found if v.target.table == table])]
    count = [verdict.met for verdict in found].count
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
        cases = {k.size: t for k, t in results.times.items() if (k.part, k.ranks) == (part, ranks)}
        for colour, kind in enumerate((OURS, *MARKS)):
            if sizes := sorted(size for size, times in cases.items() if kind in times):
                axes.loglog(
                    sizes, [cases[size][kind] for size in sizes], f"C{colour}o-", label=kind
                )
        axes.set(title=f"all_reduce, {PLOTTED[part]}, {ranks} ranks", ylabel="time (µs)")
        axes.set_xticks(list(cases), list(map(spell_bytes, cases)), rotation=45)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
