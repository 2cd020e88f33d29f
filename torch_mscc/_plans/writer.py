"""From a schedule to the text of a plan's file."""

import json
from collections import Counter
from typing import Any

from torch_mscc._plans.language import Chunk, Rank, Schedule, Step

FORMAT, VERSION = "mscc plan", 1
Document = dict[str, Any]


class _Names:
    """Numbers each rank's scratch, ports and packets in the order of their first use."""

    def __init__(self) -> None:
        self.numbers: dict[Chunk, int] = {}
        self.counts: Counter[tuple[int, str]] = Counter()

    def spell(self, chunk: Chunk, user: Rank) -> str:
        if chunk.index < 0 and chunk not in self.numbers:
            self.numbers[chunk] = self.counts[chunk.rank.number, chunk.buffer]
            self.counts[chunk.rank.number, chunk.buffer] += 1
        owner = "" if chunk.rank is user else f"@{chunk.rank.number}"
        return f"{chunk.buffer}[{self.numbers.get(chunk, chunk.index)}]{owner}"

    def describe(self, step: Step, rank: Rank) -> Document:
        if not step.peers:
            sources, to = ([self.spell(c, rank) for c in side] for side in (step.sources, step.to))
            return {"do": step.verb, "from": sources, "to": to, "at": step.at}
        team = {"team": number} if (number := step.peers[0]._number) else {}
        peers = [peer.rank.number for peer in step.peers]
        return {"do": step.verb, "peers": peers, **team, "at": step.at}


def document(name: str, schedule: Schedule, sets: int) -> Document:
    names = _Names()
    teams = [team for rank in schedule.ranks for team in rank._teams if team._steps]
    if not teams:
        raise ValueError(f"mscc: {name} has taken no step")
    numbers = [peer._number for team in teams for step in team._steps for peer in step.peers]
    return {
        "format": FORMAT,
        "version": VERSION,
        "name": name,
        "collective": schedule.collective,
        "nodes": list(schedule._sizes),
        "teams": 1 + max(*numbers, *(team._number for team in teams), 0),
        "chunks": schedule.chunks,
        "sets": sets,
        "programs": [
            {
                "rank": team.rank.number,
                "team": team._number,
                "steps": [names.describe(step, team.rank) for step in team._steps],
            }
            for team in teams
        ],
    }


def lay_out(value: Any, indent: str = "") -> str:
    """JSON in which whatever holds no object takes one line."""
    inner = indent + "  "
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        items = [inner + lay_out(item, inner) for item in value]
        return "[\n" + ",\n".join(items) + f"\n{indent}]"
    if isinstance(value, dict):
        members = [f"{json.dumps(key)}: {lay_out(item, inner)}" for key, item in value.items()]
        if any("\n" in member for member in members):
            return "{\n" + ",\n".join(inner + member for member in members) + f"\n{indent}}}"
    return json.dumps(value)
