"""From the candidates' times to rules. Near a tie the default stays."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

WORTHWHILE = 0.96  # of the default's time
TOLERATED = 1.015  # when a rule is confirmed


@dataclass(frozen=True)
class Choice:
    algorithm: str
    is_plan: bool = False
    blocks: int = 0

    def __str__(self) -> str:
        return self.algorithm + f" with {self.blocks} blocks" * (self.blocks != 0)


@dataclass(frozen=True)
class Rule:
    op: str
    least: int
    most: int
    choice: Choice
    ratio: float  # the least of its time over the default's

    def covers(self, op: str, size: int) -> bool:
        return op == self.op and self.least <= size <= self.most


Trial = tuple[str, int]  # an operation and a size
Ratios = Mapping[int, Mapping[Choice, float]]  # by size: each candidate's time over the default's


def _between(op: str, ratios: Ratios) -> list[Rule]:
    """Sizes that were not measured get a choice only if it loses at neither neighbour."""
    rules: list[Rule] = []
    for low, high in itertools.pairwise(sorted(ratios)):
        means = {
            choice: math.sqrt(ratio * ratios[high][choice])
            for choice, ratio in ratios[low].items()
            if max(ratio, ratios[high].get(choice, math.inf)) <= 1
        }
        if not means or means[best := min(means, key=means.__getitem__)] > WORTHWHILE:
            continue
        earlier = rules.pop() if rules and rules[-1].most == low else None
        if earlier and means.get(earlier.choice, math.inf) * WORTHWHILE <= means[best]:
            best = earlier.choice
        rule = Rule(op, low, high, best, min(ratios[low][best], ratios[high][best]))
        if earlier and earlier.choice == best:
            rule = replace(rule, least=earlier.least, ratio=min(rule.ratio, earlier.ratio))
        elif earlier:
            rules.append(earlier)
        rules.append(rule)
    return rules


def choose(op: str, ratios: Ratios) -> list[Rule]:
    """The first rule that covers a size counts, so those for single sizes come first."""
    spans, points = _between(op, ratios), []
    for size, candidates in sorted(ratios.items()):
        present = next((candidates[rule.choice] for rule in spans if rule.covers(op, size)), 1.0)
        best = min(candidates, key=candidates.__getitem__, default=None)
        if best and candidates[best] <= WORTHWHILE * present:
            points.append(Rule(op, size, size, best, candidates[best]))
    return points + spans


def confirm(
    found: Sequence[Rule],
    trials: Sequence[Trial],
    compare: Callable[[Sequence[Rule], Sequence[Trial]], Sequence[float]],
) -> list[Rule]:
    """Keeps the rules that gain somewhere and lose nowhere. When one goes, those that take over its
    sizes are timed there too. `compare` gives the time with some rules over that without."""
    seen: dict[Rule, dict[Trial, float]] = {rule: {} for rule in found}
    while True:
        chosen = {t: next((rule for rule in seen if rule.covers(*t)), None) for t in trials}
        due = {trial: rule for trial, rule in chosen.items() if rule and trial not in seen[rule]}
        if not due:
            return [replace(rule, ratio=min(at.values())) for rule, at in seen.items() if at]
        for trial, ratio in zip(due, compare(list(seen), list(due)), strict=True):
            seen[due[trial]][trial] = ratio
        seen = {
            rule: at
            for rule, at in seen.items()
            if not at or (min(at.values()) <= WORTHWHILE and max(at.values()) <= TOLERATED)
        }
