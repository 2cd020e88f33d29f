"""The targets, and whether the figures meet them."""

from dataclasses import dataclass

from benchmarks.plan import GLOO, KIB, MIB, NCCL, PACKETS, PLANS, STAGED
from benchmarks.results import Key, Results
from torch_mscc._bench.contenders import OURS
from torch_mscc._bench.nccl import LAYER
from torch_mscc._bench.peers import KINDS

# Yardsticks that are not contenders.
COPY, CEILING, DEFAULT_ALLOCATOR = "copy", "ceiling", "default"
COPY_SHARE, CEILING_US = 0.92, 400.0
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
    yardstick: str | None
    theirs: float | None

    @property
    def ratio(self) -> float | None:
        return self.ours / self.theirs if self.ours and self.theirs else None

    @property
    def met(self) -> bool | None:
        return None if self.ratio is None else self.ratio <= self.target.limit


def targets(part: str, size: int) -> list[Target]:
    match part:
        case "all_reduce":
            limit = 0.5 if size <= 16 * KIB else 0.7 if size <= 4 * MIB else 1.0
            peers = Target("In a graph, against the fastest peer", limit, KINDS["cuda"])
            copy = Target("Against reading and writing each tensor once", 1 / COPY_SHARE, (COPY,))
            return [peers, copy] if size == 256 * MIB else [peers]
        case "collectives":
            limit = 0.5 if size <= 256 * KIB else 1.0
            return [Target("Other collectives in a graph", limit, KINDS["cuda"])]
        case "nccl_layer":
            return [Target("Through libmscc_nccl.so, in a graph", 1.1, (OURS,), LAYER)]
        case "plans":
            native = PACKETS if size <= 16 * KIB else STAGED
            return [Target("The best example plan, in a graph", 1.3, (native,), PLANS)]
        case "eager":
            return [Target("Eager", 0.3, NCCL)]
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
            gloo = Target("CPU, against gloo", 0.05 if size <= 16 * KIB else 0.3, GLOO)
            return [gloo] if size <= 16 * KIB else [gloo, Target("CPU, against Open MPI", 0.6, MPI)]
        case "c_abi":
            return [Target("CPU, through the C ABI", 1.0, MPI)]
        case "crowded":
            return [Target("CPU, on 2 cores", 0.5, GLOO)]
        case "nodes_eager":
            return [Target("Two equal nodes over TCP, eager", 1.0, NCCL)]
        case "nodes_graph":
            return [Target("Two equal nodes over TCP, in a graph", 1.0, NCCL)]
        case "nodes_cpu":
            limit = 0.5 if size <= 16 * KIB else 0.8 if size >= 4 * MIB else 1.0
            return [Target("Two equal nodes over TCP, CPU", limit, GLOO)]
    raise ValueError(f"{part} has no target")


def verdicts(results: Results) -> list[Verdict]:
    found = []
    for key, measured in results.times.items():
        times = {**measured, CEILING: CEILING_US}
        if rate := results.setup.get("copy_gbps"):
            times[COPY] = 2 * key.size * key.ranks / rate / 1000
        if ours := results.times.get(key._replace(part="all_reduce"), {}).get(OURS):
            times[DEFAULT_ALLOCATOR] = ours
        for target in targets(key.part, key.size):
            present = [(times[kind], kind) for kind in target.yardsticks if kind in times]
            theirs, kind = min(present) if present else (None, None)
            found.append(Verdict(key, target, times.get(target.subject), kind, theirs))
    return found
