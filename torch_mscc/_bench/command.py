"""The arguments of the benchmark, and one rank's run of it."""

import argparse
import gc
import importlib.util
import os
import platform
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path

import torch
import torch.distributed as dist

from torch_mscc import _binding, _launch, _library, _units
from torch_mscc._bench import contenders, cores, gpu, mpi, peers, report, timing
from torch_mscc._bench.agreement import Unable, everywhere
from torch_mscc._bench.named import Planned
from torch_mscc._bench.operations import OPERATIONS, Case
from torch_mscc._bench.watchdog import Watchdog
from torch_mscc._plans.command import plans_in

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
DTYPE_NAMES = {str(dtype).removeprefix("torch."): short for short, dtype in DTYPES.items()}
DEFAULT_SIZES = {"cuda": "1K..256M", "cpu": "1K..32M"}
PATIENCE_SECONDS = 2 * contenders.TIMEOUT.total_seconds()  # a group's own time-out says more


def parse_sizes(text: str, factor: int = 4) -> list[int]:
    sizes: list[int] = []
    try:
        for item in text.split(","):
            first, _, last = item.partition("..")
            size, end = _units.parse_bytes(first), _units.parse_bytes(last or first)
            if not 0 < size <= end:
                raise ValueError(f"{item!r} must go upwards, from a size above zero")
            while size < end:
                sizes.append(size)
                size *= factor
            sizes.append(end)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return sizes


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [name.strip().lower().replace("-", "_") for name in text.split(",")]
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def _algorithms(text: str) -> list[str]:
    """Asks the library only when the option is given: `build` runs before there is one."""
    return names_from(("auto", *_library.choices("MSCC_ALGORITHM")))(text)


def output_file(text: str) -> Path:
    path = Path(text)
    nearest = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(nearest, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text}")
    return path


def configure_ranks(parser: argparse.ArgumentParser) -> None:
    """The arguments of every command that starts ranks."""
    add = parser.add_argument
    add(
        "--ranks",
        type=int,
        choices=range(1, 17),
        metavar="N",
        help="how many to start (default: one for each GPU, at least 2); not under torchrun",
    )
    add(
        "--nodes",
        type=int,
        choices=range(1, 17),
        metavar="N",
        help="let the ranks play this many nodes, with TCP between them; not under torchrun",
    )
    add("--device", choices=("cuda", "cpu"), help="default: cuda if there is a GPU")


def configure_job(parser: argparse.ArgumentParser) -> None:
    """The arguments that the tuner has too."""
    configure_ranks(parser)
    add = parser.add_argument
    add(
        "--dtype",
        type=lambda name: DTYPE_NAMES.get(name, name),
        choices=DTYPES,
        help="default: bf16 on cuda, fp32 on cpu",
    )
    add(
        "--plan",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="let a plan take part: a program in Python, or a compiled one; may be repeated",
    )


def configure(parser: argparse.ArgumentParser) -> None:
    configure_job(parser)
    add = parser.add_argument
    add("--tuning", type=Path, metavar="FILE", help="also time a group that has this table")
    add(
        "--op",
        type=names_from(OPERATIONS),
        help=f"any of {', '.join(OPERATIONS)} (default: all_reduce, or what the plans are for)",
    )
    add("--sizes", type=parse_sizes, help="such as 1K,32M, or 1K..256M for steps of four")
    add("--graph", action="store_true", help="replay CUDA graphs instead of calling eagerly")
    add(
        "--graph-calls",
        type=int,
        default=50,
        metavar="N",
        help="most calls in a graph (default: 50)",
    )
    add(
        "--algorithm",
        type=_algorithms,
        default=[None],
        help="any choices of MSCC_ALGORITHM, side by side",
    )
    add(
        "--compare",
        action="store_true",
        help="also time the peers that can run here: NCCL, NCCL with windows and torch's "
        "symmetric memory, or on the CPU gloo and Open MPI, with a core for each rank",
    )
    add("--json", type=output_file, metavar="FILE", help="write the results")
    add(
        "--plot",
        type=output_file,
        metavar="FILE",
        help="draw them: .png, .svg or .pdf (needs matplotlib)",
    )


def complaint_about_job(arguments: argparse.Namespace) -> str | None:
    """Settles the device first."""
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        return "--device cuda needs a GPU, and torch finds none"
    return complaint_about_ranks(arguments)


def complaint_about_ranks(arguments: argparse.Namespace) -> str | None:
    if "RANK" in os.environ and arguments.ranks not in (None, int(os.environ["WORLD_SIZE"])):
        return f"--ranks is {arguments.ranks}, but torchrun started {os.environ['WORLD_SIZE']}"
    if "RANK" in os.environ and arguments.nodes not in (None, _launch.node_count()):
        return f"--nodes is {arguments.nodes}, but torchrun started {_launch.node_count()}"
    if arguments.ranks and arguments.nodes and arguments.ranks % arguments.nodes:
        return "--ranks must be a multiple of --nodes"
    return None


def _complaint(arguments: argparse.Namespace) -> str | None:
    if arguments.graph and arguments.device != "cuda":
        return "--graph needs --device cuda"
    if arguments.graph_calls < 1:
        return "--graph-calls must be at least 1"
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        return "--plot needs a file name that ends in .png, .svg or .pdf"
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        return "--plot needs matplotlib: pip install matplotlib"
    if arguments.compare and _library.setting_value("MSCC_TAKEOVER"):
        return "--compare needs the real peers: unset MSCC_TAKEOVER"
    return None


def describe(device: torch.device, sharers: int) -> str:
    if device.type == "cpu":
        return f"{len(os.sched_getaffinity(0))} {platform.machine()} cores"
    return torch.cuda.get_device_name(device) + (
        f", {sharers} ranks to a GPU" if sharers > 1 else ""
    )


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def _note(text: str) -> None:
    say(f"note: {text}")


def join(arguments: argparse.Namespace, pins: bool = False) -> tuple[torch.device, int, str]:
    """This rank's device, the most ranks that share one, and the hardware in words."""
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if arguments.device == "cpu":
        hardware = describe(device := torch.device("cpu"), 1)
        if pins and _launch.node_count() == 1:  # a network needs a second thread
            cores.take_one(rank, world)
        dist.init_process_group("mscc", timeout=contenders.TIMEOUT)
        return device, 1, hardware
    dist.init_process_group("mscc", timeout=contenders.TIMEOUT)
    torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.all_gather_object(gpus := [""] * world, str(torch.cuda.get_device_properties(device).uuid))
    sharers = max(map(gpus.count, gpus))
    return device, sharers, describe(device, sharers)


def _rivals(
    available: peers.Peers, device: torch.device, graph: bool
) -> list[contenders.Contender]:
    if device.type == "cpu":
        return available.get(peers.KINDS["cpu"] if _launch.under_mpirun() else ["gloo"])
    stand_in = [] if graph or available.get(["NCCL"]) else ["gloo"]  # it cannot be captured
    kinds = peers.KINDS["cuda"] if _launch.node_count() == 1 else ("NCCL",)
    return available.get([*kinds, *stand_in])


def _row(case: Case, measured: timing.Timing) -> report.Row:
    name, microseconds = measured.contender.name, measured.microseconds
    rate = case.size / microseconds / 1000
    bus_rate = rate * case.operation.bus_share(case.world)
    return report.Row(case.op, case.size, name, microseconds, rate, bus_rate, measured.path)


def dtype_of(arguments: argparse.Namespace) -> str:
    return str(arguments.dtype or ("bf16" if arguments.device == "cuda" else "fp32"))


def _ours(arguments: argparse.Namespace) -> list[contenders.Contender]:
    groups = [contenders.ours(each) for each in arguments.algorithm]
    if arguments.tuning:
        groups.append(contenders.tuned(arguments.tuning))
    plans = everywhere(lambda: plans_in(arguments.plan))
    return [*groups, *map(Planned, plans)]


def _run_rank(arguments: argparse.Namespace) -> None:
    warnings.filterwarnings("ignore", category=FutureWarning)  # later torches rename some calls
    device, sharers, hardware = join(arguments, pins=arguments.compare)
    rank, world = dist.get_rank(), dist.get_world_size()
    sizes = arguments.sizes or parse_sizes(DEFAULT_SIZES[device.type])
    dtype = dtype_of(arguments)
    mode = "graph" if arguments.graph else "eager"
    nodes = _launch.node_count()
    title = f"{world} ranks{f' on {nodes} nodes' if nodes > 1 else ''}, {dtype}, {mode}; {hardware}"
    setup: dict[str, object] = {
        "ranks": world,
        "nodes": nodes,
        "device": device.type,
        "hardware": hardware,
        "dtype": dtype,
        "mode": mode,
        "torch": str(torch.__version__),
        "torch_mscc": _library.version(),
    }
    watchdog = Watchdog(PATIENCE_SECONDS)
    timer = timing.Timer(device, watchdog, _note, graph_calls=arguments.graph_calls)
    largest = max(*sizes, world * DTYPES[dtype].itemsize)
    available = peers.Peers(device, sharers, largest, watchdog, _note)
    field = _ours(arguments)
    if arguments.compare:
        if device.type == "cuda":
            setup["copy_gbps"] = rate = gpu.copy_rate()
            say(f"a copy within the GPU reads and writes {rate:.0f} GB/s in all")
        field += _rivals(available, device, arguments.graph)

    rows: list[report.Row] = []
    planned = [each.op for each in field if isinstance(each, Planned)]
    for op in arguments.op or dict.fromkeys(planned or ["all_reduce"]):
        say(f"\n{op}: {title}\n{report.HEADER}")
        for size in sizes:
            case, first = Case(op, size, DTYPES[dtype], device), len(rows)
            for measured in timer.measure(case, field, arguments.graph):
                rows.append(_row(case, measured))
                say(report.table_line(rows[-1], rows[first]))
            if rank == 0 and arguments.json:  # now, in case a later size fails
                report.write_json(arguments.json, setup, rows)
            del case
            if device.type == "cuda":
                torch.cuda.empty_cache()

    if rank == 0 and arguments.plot:
        report.write_plot(arguments.plot, title, rows)
    available.close()
    dist.destroy_process_group()


def set_choices_aside() -> list[str]:
    """Takes the settings that choose algorithms out of the environment, and names them."""
    choosing = ("MSCC_TUNING", "MSCC_PLANS", "MSCC_ALGORITHM")
    return [name for name in choosing if os.environ.pop(name, None)]


def own_command() -> list[str]:
    return [sys.executable, "-m", "torch_mscc", *sys.argv[1:]]


def size_of_job(arguments: argparse.Namespace, gpus: int | None = None) -> tuple[int, int]:
    """The ranks, and the nodes that they play."""
    if gpus is None:
        gpus = torch.cuda.device_count() if arguments.device == "cuda" else 0
    nodes = arguments.nodes or 1
    return arguments.ranks or max(max(gpus, 2) // nodes, 1) * nodes, nodes


def _start_ranks(arguments: argparse.Namespace) -> int:
    _binding.load()
    command, (world, nodes) = own_command(), size_of_job(arguments)
    if arguments.compare and arguments.device == "cpu" and nodes == 1:
        if not (obstacle := mpi.obstacle()):
            print(
                "note: Open MPI is called through mpi4py, without torch's cost a call", flush=True
            )
            return _launch.run_under_mpirun(command, world)
        print(f"note: Open MPI is left out: {obstacle}", flush=True)
    return _launch.run_ranks(command, world, nodes)


def run(arguments: argparse.Namespace) -> int:
    _launch.adopt_mpi_rank()
    if complaint := complaint_about_job(arguments) or _complaint(arguments):
        print(f"bench: {complaint}", file=sys.stderr)
        return 2
    if "RANK" not in os.environ:
        return _start_ranks(arguments)
    try:
        _run_rank(arguments)
    except (timing.Failure, Unable) as error:
        sys.stderr.write(f"bench: {error}\n")
        return 1
    # Freeing gloo's group ends its threads. One that let go of a tensor while Python finalises
    # would abort the process.
    gc.collect()
    return 0
