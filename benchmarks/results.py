"""The raw figures: one JSON object a line, added as they come, so that a failure loses none."""

import json
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.cases import Task

FILE = "results.jsonl"
LINK_RATE = "GB/s from the host"  # a key of the set-up


class Key(NamedTuple):
    part: str
    op: str
    size: int
    ranks: int


@dataclass
class Log:
    folder: Path

    def add(self, record: str, **fields: object) -> None:
        with (self.folder / FILE).open("a") as file:
            print(json.dumps({"record": record, **fields}), file=file)

    def add_case(self, record: str, task: Task, ranks: int, **fields: object) -> None:
        self.add(record, **Key(task.part, task.op, task.size, ranks)._asdict(), **fields)

    def add_time(
        self, task: Task, ranks: int, kind: str, name: str, rounds_us: list[float], path: str
    ) -> None:
        figures = {"time_us": statistics.median(rounds_us), "rounds_us": rounds_us}
        self.add_case("time", task, ranks, kind=kind, name=name, path=path, **figures)

    def took(self, what: str, since: float) -> None:
        seconds = round(time.monotonic() - since, 1)
        print(f"{seconds:6} s  {what}", flush=True)
        self.add("duration", what=what.strip(), seconds=seconds)

    def note(self, text: str) -> None:
        print(f"note: {text}", flush=True)
        self.add("note", text=text)


@dataclass
class Results:
    times: dict[Key, dict[str, float]] = field(default_factory=dict)  # µs, by kind of contender
    setup: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _records(file: Path) -> Iterator[dict[str, Any]]:
    for number, text in enumerate(file.read_text().splitlines(), 1):
        try:
            yield json.loads(text)
        except json.JSONDecodeError:
            raise ValueError(f"line {number} of {file} is damaged") from None


def read(folders: Iterable[Path]) -> Results:
    """A later folder's figure replaces an earlier one's. A case that never ran has no times."""
    results = Results()
    for folder in folders:
        for line in _records(folder / FILE):
            record = line.pop("record")
            if record == "setup":
                results.setup |= line
            elif record == "note":
                results.notes.append(line["text"])
            elif record in ("planned", "time"):
                times = results.times.setdefault(Key(*(line[name] for name in Key._fields)), {})
                if record == "time":
                    times[line["kind"]] = line["time_us"]
                    if line["name"] != line["kind"]:
                        results.setup[line["kind"]] = (
                            line["name"].removeprefix(line["kind"]).strip()
                        )
    return results
