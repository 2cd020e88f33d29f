"""What a run says. Rank 0 prints each line as it comes, and keeps the file up to date, so that a
run that is cut short leaves a report too."""

import ipaddress
import re
import time
from collections.abc import Collection
from pathlib import Path

LABEL_WIDTH = 34
CUT_SHORT = "FAILED: the run ended here, before it was complete."


def _unless_address(match: re.Match[str]) -> str:
    """It may have a port, and end a clause."""
    word = match[0].rstrip(".:")
    for candidate in (word, word.rpartition(":")[0]):
        try:
            ipaddress.ip_address(candidate)
        except ValueError:
            continue
        return "<address>" + match[0][len(word) :]
    return match[0]


def anonymous(text: str, hosts: Collection[str]) -> str:
    """Without network addresses, the names of `hosts`, and the folders of paths."""
    text = re.sub(r"(?<![\w.])[0-9A-Fa-f:.]{3,}(?:%\w+)?(?!\w)", _unless_address, text)
    for host in sorted(filter(None, hosts), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(host)}(?:\.[\w-]+)*(?![\w-])", "<host>", text)
    return re.sub(r"(?<![\w/])/(?:[^\s/]+(?: [^\s/]+)*/)+", ".../", text)


class Report:
    def __init__(self, file: Path | None) -> None:
        """`file` is None on all ranks but the first."""
        self.file, self.began = file, time.monotonic()
        self.lines: list[str] = []
        self.failures: list[str] = []
        self.hosts: set[str] = set()

    def _say(self, line: str, is_last: bool = False) -> None:
        if self.file:
            print(line, flush=True)
            self.lines.append(line)
            ending = [] if is_last else ["", CUT_SHORT]
            self.file.write_text("\n".join([*self.lines, *ending, ""]), encoding="utf-8")

    def heading(self, text: str) -> None:
        self._say(f"\n{text}" if self.lines else text)

    def row(self, label: str, text: str) -> None:
        self._say(f"  {label:<{LABEL_WIDTH}}{text}")

    def quote(self, label: str, text: str) -> None:
        """For a text that is not ours, such as an error's."""
        self.row(label, anonymous(" ".join(text.split()), self.hosts))

    def outcome(self, label: str, error: str, otherwise: str = "") -> None:
        if error:
            self.failures.append(label)
            self.quote(label, f"FAILED: {error}")
        else:
            self.row(label, otherwise)

    def conclude(self, reservation: str = "") -> int:
        """Says the verdict, and returns the exit status."""
        failures = "; ".join(self.failures)
        verdict = (
            f"FAILED: {failures}." if failures else f"PASSED: all values are right{reservation}."
        )
        self._say(f"\n{verdict} That took {time.monotonic() - self.began:.0f} s.", is_last=True)
        if self.file:
            print(f"The report is in {self.file}. It has no host names or addresses.", flush=True)
        return int(bool(failures))
