"""A run's results, as a table, JSON and a plot."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from torch_mscc._units import spell_bytes

HEADER = (
    f"{'size':>10}  {'contender':<18}{'time (µs)':>11}{'algbw (GB/s)':>14}{'busbw (GB/s)':>14}"
    f"  {'path':<9} time / ours"
)


@dataclass
class Row:
    op: str
    bytes: int
    contender: str
    time_us: float
    algbw_gbps: float
    busbw_gbps: float
    path: str


def table_line(row: Row, ours: Row) -> str:
    size = spell_bytes(row.bytes) if row is ours else ""
    ratio = "" if row is ours else f"{row.time_us / ours.time_us:.2f}"
    return (
        f"{size:>10}  {row.contender:<18}{row.time_us:>11.2f}{row.algbw_gbps:>14.2f}"
        f"{row.busbw_gbps:>14.2f}  {row.path:<9} {ratio}"
    ).rstrip()


def write_json(path: Path, setup: dict[str, object], rows: list[Row]) -> None:
    results = [dataclasses.asdict(row) for row in rows]
    path.write_text(json.dumps({"setup": setup, "results": results}, indent=2) + "\n")


def write_plot(path: Path, title: str, rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    operations = list(dict.fromkeys(row.op for row in rows))
    figure = Figure(figsize=(11, 4 * len(operations)), layout="constrained")
    figure.suptitle(title)
    for op, (times, rates) in zip(
        operations, figure.subplots(len(operations), 2, squeeze=False), strict=True
    ):
        for name in dict.fromkeys(row.contender for row in rows):
            own = [row for row in rows if (row.op, row.contender) == (op, name)]
            sizes = [row.bytes for row in own]
            times.plot(sizes, [row.time_us for row in own], "o-", label=name)
            rates.plot(sizes, [row.busbw_gbps for row in own], "o-", label=name)
        times.set(yscale="log", ylabel="time (µs)")
        rates.set(ylabel="bus bandwidth (GB/s)")
        for axes in (times, rates):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: spell_bytes(int(size)))
            axes.tick_params("x", labelrotation=30)
            axes.set_title(op)
            axes.grid(alpha=0.3)
            axes.legend()
    figure.savefig(path)
