"""Writes tuning tables. The library is their only judge."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_mscc import _abi, _units
from torch_mscc._bench.named import COLLECTIVES
from torch_mscc._plans.plan import Plan
from torch_mscc._plans.writer import lay_out
from torch_mscc._tuner.rules import Rule

FORMAT, VERSION = "mscc tuning", 1
KEY = ("device", "hardware", "link", "nodes")


def read(path: Path) -> dict[str, Any]:
    """An empty table if there is no file. One that cannot be read is never overwritten."""
    if not path.exists():
        return {"format": FORMAT, "version": VERSION, "entries": []}
    _abi.call("tuning_check", os.fsencode(path))
    return dict(json.loads(path.read_text(encoding="utf-8-sig")))


def _spell(size: int) -> str | int:
    return text if _units.parse_bytes(text := _units.spell_bytes(size)) == size else size


def _describe(rule: Rule, path: Path, plans: Mapping[str, Plan]) -> dict[str, Any]:
    """A plan's file is named after its contents, so that no other entry's is overwritten."""
    choice: dict[str, Any] = {"algorithm": rule.choice.algorithm}
    if rule.choice.is_plan:
        plan = plans[rule.choice.algorithm]
        digest = hashlib.sha256(plan.text.encode()).hexdigest()[:8]
        choice = {"plan": f"{plan.name}.{digest}.json"}
        plan.save(path.with_name(choice["plan"]))
    if rule.choice.blocks:
        choice["blocks"] = rule.choice.blocks
    sizes = {"from": _spell(rule.least), "to": _spell(rule.most)}
    note = f"up to {1 / rule.ratio:.2f} times as fast"
    return {"collective": COLLECTIVES[rule.op], **sizes, **choice, "note": note}


def write(
    path: Path,
    about: Mapping[str, Any],
    ops: Sequence[str],
    rules: Sequence[Rule],
    plans: Mapping[str, Plan],
) -> None:
    """Replaces the rules for `ops` in the entry for this hardware, and keeps all else."""
    table, key = read(path), {name: about[name] for name in KEY}
    entry = next((one for one in table["entries"] if all(one[n] == key[n] for n in KEY)), None)
    if entry is None:
        table["entries"].append(entry := {**key, "rules": []})
    tuned = {COLLECTIVES[op] for op in ops}
    entry["rules"] = [rule for rule in entry["rules"] if rule["collective"] not in tuned]
    entry["rules"] += [_describe(rule, path, plans) for rule in rules]
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # a job may be reading it
        (draft := Path(folder, "table")).write_text(lay_out(table) + "\n", encoding="utf-8")
        draft.replace(target)
