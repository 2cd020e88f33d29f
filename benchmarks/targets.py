"""The targets, and whether the figures meet them."""

import math
from dataclasses import dataclass

from benchmarks.cases import (
    AFTER_COMPUTE,
    BLOCKS_OF,
    COPY,
    FEW_BLOCKS,
    FEW_TOKENS,
    FLASHINFER,
    FLASHINFER_LARGEST,
    FLASHINFER_MOE,
    GLOO,
    GROUPED,
    KIB,
    MIB,
    NCCL,
    PACKETS,
    PLANS,
    STAGED,
)
from benchmarks.results import LINK_RATE, Key, Results
from torch_mscc._bench.contenders import OURS
from torch_mscc._bench.nccl import LAYER
from torch_mscc._bench.peers import KINDS

# Yardsticks that are not contenders.
CEILING, CEILING_US, DEFAULT_ALLOCATOR = "allowed", 400.0, "default allocator"
SMALLEST, FLOOR, IN_A_STREAM = "mscc at 1 KiB", "floor", "in a stream of calls"
MPI = ("Open MPI",)


@dataclass(frozen=True)
class Target:
    """Our time may be at most `limit` times that of the fastest of `yardsticks`."""

    table: str
    limit: float
    yardsticks: tuple[str, ...]
    subject: str = OURS  # whose time counts as ours


@dataclass
class Verdict:
    key: Key
    target: Target
    ours: float | None
    theirs: dict[str, float]  # of those yardsticks that have a time

    @property
    def ratio(self) -> float | None:
        return self.ours / min(self.theirs.values()) if self.ours and self.theirs else None

    @property
    def met(self) -> bool | None:
        return None if self.ratio is None else self.ratio <= self.target.limit


def targets(part: str, size: int) -> list[Target]:
    match part:
        case "all_reduce":
            limit = 0.5 if size <= 16 * KIB else 0.7 if size <= 4 * MIB else 1.0
            table = "All-reduce in a graph"
            engines = [Target(table, 1.0, (FLASHINFER,))] * (size <= FLASHINFER_LARGEST)
            return [Target(table, limit, KINDS["cuda"]), *engines]
        case "then_kernel":
            table = "All-reduce and then a kernel of the user's, in a graph"
            return [Target(table, 1.0, (*KINDS["cuda"], FLASHINFER))]
        case "norm":
            limit = 1.0 if size in FEW_TOKENS else math.inf
            return [
                Target("All-reduce, residual add and RMSNorm, in a graph", limit, (FLASHINFER,))
            ]
        case "grouped":
            table = "32 uneven broadcasts in a group, and one all-gather, in a graph"
            return [Target(table, 2.0, (OURS,), GROUPED)]
        case "moe" if size <= 128:
            table = "Dispatch and combine, in a graph"
            return [Target(table, 0.4, NCCL), Target(table, 1.0, (FLASHINFER_MOE,))]
        case "moe":
            table = "Dispatch and combine of many tokens, in a graph"
            return [Target(table, math.inf, NCCL), Target(table, 1 / 0.8, (COPY,))]
        case "few_blocks":
            return [Target(f"With {FEW_BLOCKS} blocks for both, in a graph", 1.0, NCCL)]
        case _ if part in BLOCKS_OF:
            path, blocks = part.partition("_")[0], BLOCKS_OF[part]
            table = f"{path.capitalize()}, with {blocks} blocks for both, in a graph"
            return [Target(table, 0.6 if path == "direct" else 0.75, NCCL)]
        case "host_memory" if size <= 16 * KIB:
            return [Target("Through host memory, small, in a graph", 2.0, (SMALLEST,))]
        case "host_memory":
            # 85% of what the link carries both ways at once, which is a tenth below its one way.
            limit = round(1.1 / 0.85, 2) if size >= 32 * MIB else math.inf
            return [Target("Through host memory, large, in a graph", limit, (FLOOR,))]
        case "collectives":
            limit = 0.5 if size <= 256 * KIB else 1.0
            return [Target("Other collectives in a graph", limit, KINDS["cuda"])]
        case "nccl_layer":
            return [Target("Through libmscc_nccl.so, in a graph", 1.1, (OURS,), LAYER)]
        case "plans":
            native = PACKETS if size <= 16 * KIB else STAGED
            return [Target("The best example plan, in a graph", 1.3, (native,), PLANS)]
        case "eager":
            return [Target("Eager, on tensors that change", 0.5, NCCL)]
        case "staged" | "staged_collectives":
            return [Target("Staged, in a graph", 0.8, NCCL)]
        case "expandable":
            return [Target("With expandable segments, in a graph", 1.1, (DEFAULT_ALLOCATOR,))]
        case "train_expandable":
            return [Target("A step of training, with expandable segments", 1.0, NCCL)]
        case "send_recv":
            return [Target("Send and receive round a ring, in a graph", 0.8, NCCL)]
        case "startup":
            return [Target("From creating the group to the first result", 0.5, NCCL)]
        case "no_mps":
            return [Target("Without MPS, in a graph", 1.0, (CEILING,))]
        case "no_mps_eager":
            return [Target("Without MPS, eager", 1.0, (CEILING,))]
        case "decode":
            return [Target("A step of tensor-parallel decoding", 1.0, NCCL + GLOO)]
        case "train":
            return [Target("A step of training", 1.0, NCCL + GLOO)]
        case "cpu":
            gloo = Target("CPU, through torch", 0.05 if size <= 16 * KIB else 0.3, GLOO)
            return [gloo] if size <= 16 * KIB else [gloo, Target(gloo.table, 0.6, MPI)]
        case "c_abi":
            return [Target("CPU, through the C ABI", 1.0, MPI)]
        case "crowded":
            return [Target("CPU, on 2 cores", 0.5, GLOO)]
        case "nodes_eager":
            return [Target("Two equal nodes over TCP, eager", 0.6, NCCL)]
        case "nodes_graph":
            return [Target("Two equal nodes over TCP, in a graph", 0.6, NCCL)]
        case "nodes_eager_after_compute":
            return [Target("Two nodes, after 0.5 s of compute, eager", 1.5, (IN_A_STREAM,))]
        case "nodes_graph_after_compute":
            return [Target("Two nodes, after 0.5 s of compute, in a graph", 1.5, (IN_A_STREAM,))]
        case "nodes_cpu":
            limit = 0.5 if size <= 16 * KIB else 0.8 if size >= 4 * MIB else 1.0
            return [Target("Two equal nodes over TCP, CPU", limit, GLOO)]
    raise ValueError(f"{part} has no target")


def verdicts(results: Results) -> list[Verdict]:
    found = []
    for key, measured in results.times.items():
        times = {**measured, CEILING: CEILING_US}
        if ours := results.times.get(key._replace(part="all_reduce"), {}).get(OURS):
            times[DEFAULT_ALLOCATOR] = ours
        if ours := results.times.get(key._replace(size=KIB), {}).get(OURS):
            times[SMALLEST] = ours
        back_to_back = key._replace(part=key.part.removesuffix(AFTER_COMPUTE))
        if ours := results.times.get(back_to_back, {}).get(OURS):
            times[IN_A_STREAM] = ours
        if rate := results.setup.get(LINK_RATE):  # all ranks' reads share the one link
            times[FLOOR] = 2 * (key.ranks - 1) * key.size / rate / 1000
        for target in targets(key.part, key.size):
            theirs = {kind: times[kind] for kind in target.yardsticks if kind in times}
            found.append(Verdict(key, target, times.get(target.subject), theirs))
    return found
