"""One rank's part in tuning. All ranks get the same times, and so the same rules."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from torch_mscc import ext
from torch_mscc._bench import contenders, timing
from torch_mscc._bench.named import COLLECTIVES, Named
from torch_mscc._bench.operations import Case, fitted_size
from torch_mscc._channels import membership
from torch_mscc._channels.algorithms import Algorithm
from torch_mscc._plans.plan import Plan
from torch_mscc._tuner import rules, table
from torch_mscc._tuner.rules import Choice, Rule, Trial
from torch_mscc._units import spell_bytes

HOPELESS, HOPELESS_FROM = 3, 1 << 20  # times the best, at a size from which the gap only grows
CONFIRMATIONS = 2  # each with its own graphs; the worst counts
RELEASE_FROM = 32 << 20


class Search:
    def __init__(
        self,
        timer: timing.Timer,
        dtype: torch.dtype,
        plans: Mapping[str, Plan],
        say: Callable[[str], None],
    ) -> None:
        self.timer, self.dtype, self.plans, self.say = timer, dtype, plans, say
        self.default = contenders.ours(None)
        self.about = membership.describe(self.default.group, timer.device)
        self.built_in = ext.AlgorithmCollectionBuilder().build_default_algorithms()

    def _contender(self, algorithm: Algorithm, blocks: int = 0) -> Named:
        return Named(contenders.OURS, algorithm.name, self.default.group, [algorithm], blocks)

    def candidates(self, op: str) -> dict[Choice, Named]:
        """NVLS sums in an order of its own, and the CPU has no direct algorithm."""
        left_out = ("nvls",) if self.timer.device.type == "cuda" else ("nvls", "fullmesh")
        algorithms = [
            algorithm
            for algorithm in self.built_in
            if algorithm.name.startswith(f"default_{COLLECTIVES[op]}_")
            and not any(word in algorithm.name for word in left_out)
            and len(self.about["nodes"]) == 1
        ]
        algorithms += [plan for plan in self.plans.values() if plan.collective == COLLECTIVES[op]]
        most = self.about["blocks"]
        grids = [0, *(most // part for part in (8, 4, 2, 1) if most // part >= 4)]
        return {
            Choice(algorithm.name, isinstance(algorithm, Plan), blocks): self._contender(
                algorithm, blocks
            )
            for algorithm in algorithms
            for blocks in grids
            if blocks != most or not algorithm.name.endswith("packet")  # which that does not limit
        }

    def _measure(
        self, op: str, size: int, field: Sequence[contenders.Contender]
    ) -> tuple[int, list[timing.Timing]]:
        on_gpu = self.timer.device.type == "cuda"
        case = Case(op, size, self.dtype, self.timer.device)
        size, timings = case.size, self.timer.measure(case, field, graph=on_gpu)
        del case
        if on_gpu and size >= RELEASE_FROM:
            torch.cuda.empty_cache()
        return size, timings

    def explore(self, op: str, sizes: Sequence[int]) -> list[Rule]:
        candidates, ratios = self.candidates(op), {}
        baseline = self._contender(self.built_in[f"default_{COLLECTIVES[op]}"])
        for number, asked in enumerate(sizes if candidates else (), 1):
            size, (default, *others) = self._measure(op, asked, [baseline, *candidates.values()])
            ratios[size] = found = {
                choice: 1.0  # it is the default under another name, and any difference is noise
                if (choice.blocks, other.path) == (0, default.path)
                else other.microseconds / default.microseconds
                for choice, other in zip(candidates, others, strict=True)
            }
            best = min(found, key=found.__getitem__)
            verdict = f"{1 / found[best]:.2f} times as fast: {best}"
            self.say(
                f"{op} {number:2}/{len(sizes)} {spell_bytes(size):>9}"
                f" {default.microseconds:10.2f} µs"
                f"  {verdict if found[best] <= rules.WORTHWHILE else 'the default stays'}"
            )
            hopeless = [
                c for c in found if size >= HOPELESS_FROM and found[c] > HOPELESS * found[best]
            ]
            for choice in hopeless:
                del candidates[choice]
        return rules.choose(op, ratios)

    def _group_with(self, found: Sequence[Rule]) -> contenders.Group:
        with tempfile.TemporaryDirectory() as folder:
            table.write(path := Path(folder, "table.json"), self.about, (), found, self.plans)
            return contenders.tuned(path)

    def _compare(self, found: Sequence[Rule], trials: Sequence[Trial]) -> list[float]:
        """Times a group that has the rules beside one that has none, as programs call them."""
        self.say(f"confirming {len(found)} rule{'s' * (len(found) != 1)} at {len(trials)} sizes")
        tuned = self._group_with(found)

        def ratio(op: str, size: int) -> float:
            _, (default, ours) = self._measure(op, size, [self.default, tuned])
            return ours.microseconds / default.microseconds

        ratios = [max(ratio(*trial) for _ in range(CONFIRMATIONS)) for trial in trials]
        dist.destroy_process_group(tuned.group)
        return ratios

    def confirm(self, found: Sequence[Rule], sizes: Sequence[int]) -> list[Rule]:
        """Also between the sizes."""
        trials = {
            (op, fitted_size(op, size * halves // 2, self.dtype))
            for op in {rule.op for rule in found}
            for size in sizes
            for halves in (2, 3)
        }
        return rules.confirm(found, sorted(trials), self._compare)
