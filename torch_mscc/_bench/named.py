"""Our own algorithms by name, and plans, as contenders."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch.distributed as dist

from torch_mscc import _abi
from torch_mscc._bench.agreement import Unable
from torch_mscc._bench.contenders import PLAN, Contender, Group, Method, group_under
from torch_mscc._bench.operations import Case
from torch_mscc._channels import membership
from torch_mscc._channels.algorithms import Algorithm
from torch_mscc._plans.plan import Plan
from torch_mscc._units import spell_nodes

COLLECTIVES = {
    "all_reduce": "allreduce",
    "all_gather": "allgather",
    "reduce_scatter": "reducescatter",
    "broadcast": "broadcast",
}


class Named(Contender):
    """Those of `algorithms` that are for a case's operation are its methods."""

    def __init__(
        self,
        kind: str,
        name: str,
        group: dist.ProcessGroup,
        algorithms: Sequence[Algorithm],
        blocks: int = 0,
    ) -> None:
        super().__init__(kind, name)
        self.group, self.algorithms, self.blocks = group, algorithms, blocks

    def methods(self, case: Case) -> list[Method]:
        fitting = [one for one in self.algorithms if one.collective == COLLECTIVES.get(case.op)]
        if not fitting:
            raise Unable(f"it is not for {case.op}")
        return [self._method(algorithm, case) for algorithm in fitting]

    def _method(self, algorithm: Algorithm, case: Case) -> Method:
        """On the CPU, Python's checks of the arguments would take longer than a small call."""
        given = (self.group, case.buffers.input, case.buffers.output)
        name = algorithm.name if len(self.algorithms) > 1 else ""
        if case.device.type == "cuda":  # whose stream changes for a capture
            call = functools.partial(algorithm.execute, *given, blocks=self.blocks)
            return Method(case.buffers, call, name)
        function, arguments = algorithm._prepare(*given)
        entry = _abi.function(function)

        def run() -> None:
            if status := entry(*arguments):
                raise _abi.failure(status)

        return Method(case.buffers, run, name)


def require_fit(plan: Plan) -> None:
    nodes = membership.describe(dist.group.WORLD, "cpu")["nodes"]
    if list(plan.nodes) != list(nodes):
        ours = spell_nodes(nodes or [dist.get_world_size()])
        raise Unable(f"{plan.name} is for {spell_nodes(plan.nodes)} ranks, not {ours}")


class Planned(Group):
    """A group that runs a plan, and so pays for torch's part of a call as the others do."""

    def __init__(self, plan: Plan) -> None:
        require_fit(plan)
        with tempfile.TemporaryDirectory() as folder:
            plan.save(file := Path(folder, "plan.json"))
            super().__init__(PLAN, plan.name, group_under(MSCC_PLANS=str(file), MSCC_TUNING=""))
        self.op = next(op for op, name in COLLECTIVES.items() if name == plan.collective)

    def methods(self, case: Case) -> list[Method]:
        if case.op != self.op:
            raise Unable(f"it is not for {case.op}")
        return super().methods(case)
