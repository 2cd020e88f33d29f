"""What is measured, and which of it shares a set of processes."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from torch_mscc._bench.nccl import LAYER
from torch_mscc._bench.peers import KINDS

KIB, MIB = 1 << 10, 1 << 20
GPU_SIZES = (KIB, 16 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB)
SMALL_SIZES, LARGE_SIZES = GPU_SIZES[:2], GPU_SIZES[-2:]
FEW_SIZES, CPU_SIZES = (16 * KIB, MIB, 32 * MIB), (KIB, 256 * KIB, 4 * MIB, 32 * MIB)
DECODING_SIZES = (16 * KIB, 256 * KIB, MIB)  # 1, 16 and 64 tokens of 8,192 elements
FEW_BLOCKS = 16  # about what NCCL takes on NVLink, so that it leaves the GPU to computing
# Parts for 2 ranks with fewer still. What a block moves is the figure that carries over to NVLink.
BLOCKS_OF = {"direct_4_blocks": 4, "direct_8_blocks": 8, "staged_4_blocks": 4, "staged_8_blocks": 8}
HOST_SIZES = (KIB, 16 * KIB, 256 * KIB, 4 * MIB, 32 * MIB)
BATCHES = (1, 8, 64)
WIDTH_OF = {"rows of 4,096": 4096, "rows of 8,192": 8192}  # the operations of the part "norm"
FEW_TOKENS, MANY_TOKENS = (1, 4, 16, 64), (512, 4096)
MOE, MOE_TOKENS = "dispatch and combine", (1, 8, 32, 128, 4096)
GROUPED, GROUPED_CALLS, GROUPED_SIZES = "32 broadcasts", 32, (16 * KIB, 128 * KIB)
RANKS, CPU_RANKS = (2, 4, 8), (2, 8)
USUAL_RANKS = 4
RANKS_OF_PARTS = {  # that do not have just the usual
    **dict.fromkeys(("eager", "all_reduce", "decode", "norm", "grouped", "moe"), RANKS),
    **dict.fromkeys(BLOCKS_OF, (2,)),
    "host_memory": (2, 4),
}
BY_BLOCK = ("all_reduce", "all_gather")
CROWDED_RANKS, CROWDED_CORES = 4, 2
NODES = 2
AFTER_COMPUTE = "_after_compute"  # ends the name of a part
OTHERS = ("all_gather", "reduce_scatter", "all_to_all", "broadcast")
TRAINING, END_TO_END = ("DDP", "FSDP2"), ("decode", "train", "train_expandable")
PLANS, PACKETS, STAGED = "plans", "packets", "staged"  # contenders of our own
NCCL, GLOO = ("NCCL",), ("gloo",)
FLASHINFER, FLASHINFER_LARGEST = "FlashInfer", 4 * MIB  # engines use NCCL for more
FLASHINFER_MOE, COPY = "FlashInfer one-sided", "at the copy rate"


@dataclass(frozen=True)
class Task:
    part: str
    op: str
    size: int  # bytes; for decoding, the norm and MoE the tokens, and for training 0
    peers: tuple[str, ...]
    graph: bool = False


@dataclass(frozen=True)
class Job:
    setting: str  # mps, no_mps, cpu, crowded or c_abi
    ranks: int
    tasks: tuple[Task, ...]
    nodes: int = 1  # that the ranks play, with TCP between them

    @property
    def layout(self) -> str:
        return f"{'+'.join([str(self.ranks // self.nodes)] * self.nodes)} ranks"

    @property
    def on_gpu(self) -> bool:
        return self.setting in ("mps", "no_mps")


def _sweep(
    part: str, ops: Collection[str], sizes: Collection[int], peers: tuple[str, ...], graph: bool
) -> list[Task]:
    return [Task(part, op, size, peers, graph) for op in ops for size in sizes]


def _against_all_peers(part: str, sizes: Collection[int]) -> list[Task]:
    peers = [(*KINDS["cuda"], *[FLASHINFER] * (size <= FLASHINFER_LARGEST)) for size in sizes]
    return [Task(part, "all_reduce", *both, True) for both in zip(sizes, peers, strict=True)]


def _end_to_end(peers: tuple[str, ...], graph: bool) -> list[Task]:
    return [
        *_sweep("decode", ["decode"], BATCHES, peers, graph),
        *_sweep("train", TRAINING, [0], peers, False),
    ]


# Start-up needs fresh processes, so it is first. Eager calls precede captures, after which NCCL
# orders its streams with more events. Expandable segments change the allocator, so they are last.
UNDER_MPS = (
    Task("startup", "all_reduce", KIB, NCCL),
    *_sweep("eager", ["all_reduce"], SMALL_SIZES, NCCL, False),
    *_against_all_peers("all_reduce", GPU_SIZES),
    *_against_all_peers("then_kernel", DECODING_SIZES),
    *_sweep("norm", WIDTH_OF, FEW_TOKENS, (FLASHINFER,), True),
    *_sweep("norm", WIDTH_OF, MANY_TOKENS, (), True),
    *_sweep("grouped", ["all_gather"], GROUPED_SIZES, (), True),
    *_sweep("moe", [MOE], MOE_TOKENS, (*NCCL, FLASHINFER_MOE), True),
    *_sweep("few_blocks", ["all_reduce"], LARGE_SIZES, NCCL, True),
    *(task for part in BLOCKS_OF for task in _sweep(part, BY_BLOCK, LARGE_SIZES[1:], NCCL, True)),
    *_sweep("host_memory", ["all_reduce"], HOST_SIZES, (), True),
    *_sweep("nccl_layer", ["all_reduce"], FEW_SIZES, (LAYER,), True),
    *_sweep("plans", ["all_reduce"], (16 * KIB, 32 * MIB), (), True),
    *_sweep("collectives", OTHERS[:2], FEW_SIZES, KINDS["cuda"], True),
    *_sweep("collectives", OTHERS[2:], FEW_SIZES, ("NCCL", "NCCL window"), True),
    *_sweep("send_recv", ["send_recv"], FEW_SIZES, NCCL, True),
    *_end_to_end(NCCL, True),
    *_sweep("staged", ["all_reduce"], GPU_SIZES[-3:], NCCL, True),
    *_sweep("staged_collectives", OTHERS, FEW_SIZES, NCCL, True),
    *_sweep("expandable", ["all_reduce"], GPU_SIZES[-3:], (), True),
    *_sweep("train_expandable", TRAINING, [0], NCCL, False),
)
WITHOUT_MPS = (
    Task("no_mps", "all_reduce", KIB, (), graph=True),
    Task("no_mps_eager", "all_reduce", KIB, ()),
)
CROWDED = tuple(_sweep("crowded", ["all_reduce"], CPU_SIZES[:-1], GLOO, False))
ON_CPU = tuple(_sweep("cpu", ["all_reduce"], CPU_SIZES, KINDS["cpu"], False))
C_ABI = tuple(_sweep("c_abi", ["all_reduce"], SMALL_SIZES, ("Open MPI",), False))
NODES_UNDER_MPS = (
    *_sweep("nodes_eager", ["all_reduce"], FEW_SIZES, NCCL, False),
    *_sweep("nodes_graph", ["all_reduce"], FEW_SIZES, NCCL, True),
    Task("nodes_eager_after_compute", "all_reduce", FEW_SIZES[0], ()),
    Task("nodes_graph_after_compute", "all_reduce", FEW_SIZES[0], (), graph=True),
)
NODES_ON_CPU = tuple(_sweep("nodes_cpu", ["all_reduce"], FEW_SIZES, GLOO, False))
TASKS = UNDER_MPS + WITHOUT_MPS + CROWDED + ON_CPU + C_ABI + NODES_UNDER_MPS + NODES_ON_CPU
PARTS = (*dict.fromkeys(task.part for task in TASKS), "nodes")


def is_among(task: Task, parts: Collection[str]) -> bool:
    """The part "nodes" stands for all that begin so."""
    return task.part in parts or ("nodes" in parts and task.part.startswith("nodes_"))


def jobs(gpu: bool) -> list[Job]:
    """With no GPU, the end-to-end steps run on the CPU. Jobs that fork precede those of mpirun."""

    def tasks_for(ranks: int) -> tuple[Task, ...]:
        return tuple(t for t in UNDER_MPS if ranks in RANKS_OF_PARTS.get(t.part, [USUAL_RANKS]))

    on_gpu = [
        Job("no_mps", 2, WITHOUT_MPS),
        *(Job("mps", ranks, tasks_for(ranks)) for ranks in RANKS),
        Job("mps", USUAL_RANKS, NODES_UNDER_MPS, NODES),
    ]
    return [
        *(on_gpu if gpu else [Job("cpu", 2, tuple(_end_to_end(GLOO, False)))]),
        Job("crowded", CROWDED_RANKS, CROWDED),
        Job("cpu", USUAL_RANKS, NODES_ON_CPU, NODES),
        *(Job("cpu", ranks, ON_CPU) for ranks in CPU_RANKS),
        *(Job("c_abi", ranks, C_ABI) for ranks in CPU_RANKS),
    ]


def without(task: Task, kinds: Collection[str]) -> Task:
    return replace(task, peers=tuple(kind for kind in task.peers if kind not in kinds))


def remainder(job: Job, index: int, culprit: str) -> Job:
    """What to try in new processes, after task `index` failed in the turn of `culprit`.

    A peer loses its place in the rest of that sweep, or in all if it failed its first task.
    A failure of our own ends the sweep.
    """
    failed, rest = job.tasks[index], job.tasks[index:]
    sweep = [task for task in rest if (task.part, task.op) == (failed.part, failed.op)]
    if culprit not in failed.peers:
        return replace(job, tasks=tuple(task for task in rest if task not in sweep))
    barred = sweep if any(culprit in task.peers for task in job.tasks[:index]) else rest
    kinds = [culprit, "NCCL window"] if culprit == "NCCL" else [culprit]  # one communicator
    return replace(job, tasks=tuple(without(t, kinds) if t in barred else t for t in rest))
