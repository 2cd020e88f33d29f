"""A proved plan as text: a column for each team, in which a step lies below all that it needs."""

from collections import Counter
from typing import Any

from torch_mscc._plans.writer import Document
from torch_mscc._units import spell_nodes

Strand = tuple[int, int]  # a rank and a team


def _with_owner(chunk: str, rank: int) -> str:
    name, _, owner = chunk.replace(" ", "").partition("@")
    return f"{name}@{int(owner or rank)}"


def _events(step: Document, strand: Strand, counts: Counter[Any]) -> tuple[list[Any], list[Any]]:
    """What a step waits for, and what it sends."""
    if "peers" not in step:
        sides = ([_with_owner(c, strand[0]) for c in step[side]] for side in ("from", "to"))
        needs, gives = ([chunk for chunk in side if chunk.startswith("packets")] for side in sides)
        return needs, gives
    sends, signals = step["do"] == "signal", []
    for rank in step["peers"]:
        peer = (rank, step.get("team", 0))
        way = (strand, peer) if sends else (peer, strand)
        counts[way, sends] += 1
        signals.append((way, counts[way, sends]))
    return ([], signals) if sends else (signals, [])


def _rows(programs: dict[Strand, list[Document]]) -> list[dict[Strand, Document]]:
    counts: Counter[Any] = Counter()
    pending = {
        strand: [(step, *_events(step, strand, counts)) for step in steps]
        for strand, steps in programs.items()
    }
    happened: set[Any] = set()
    rows = []
    while ready := [s for s, rest in pending.items() if rest and happened >= set(rest[0][1])]:
        taken = {strand: pending[strand].pop(0) for strand in ready}
        happened.update(event for _, _, gives in taken.values() for event in gives)
        rows.append({strand: step for strand, (step, _, _) in taken.items()})
    return rows


def _lines(step: Document) -> list[str]:
    if "peers" in step:
        team = f" (team {step['team']})" if step.get("team") else ""
        arrow = "->" if step["do"] == "signal" else "<-"
        return [f"{step['do']} {arrow} {','.join(map(str, step['peers']))}{team}"]
    first, *others = step["from"]
    indent = " " * (len(step["do"]) - 1)
    sources = [f"{step['do']} {first}", *(f"{indent}+ {chunk}" for chunk in others)]
    return [*sources, *(f"{indent[1:]}-> {chunk}" for chunk in step["to"])]


def draw(plan: Document) -> str:
    programs = {(one["rank"], one["team"]): one["steps"] for one in plan["programs"]}
    strands = sorted(programs)
    headings = [f"rank {rank}" + f", team {team}" * (plan["teams"] > 1) for rank, team in strands]
    table = [[[heading] for heading in headings]]
    table += [[_lines(row[s]) if s in row else [] for s in strands] for row in _rows(programs)]
    widths = [max(len(line) for row in table for line in row[i]) for i in range(len(strands))]
    text = [
        f"{plan['name']}: {plan['collective']} on {spell_nodes(plan['nodes'])} ranks; "
        f"chunks: {plan['chunks']}; sets of scratch: {plan['sets']}"
    ]
    for row in table:
        text.append("-+-".join("-" * width for width in widths))
        for line in range(max(map(len, row))):
            cells = ("".join(cell[line : line + 1]) for cell in row)
            text.append(" | ".join(map(str.ljust, cells, widths)).rstrip())
    return "\n".join(text)
