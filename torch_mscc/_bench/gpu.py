"""What timing on a GPU needs besides the contenders."""

import functools
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from torch_mscc._bench.agreement import largest

COPY_BYTES = 1 << 30


def seconds(run: Callable[[], object], times: int) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(times):
        run()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(run: Callable[[], object]) -> Callable[[], None]:
    """Unlike `torch.cuda.graph`, leaves the allocator's cache, and so peers' mappings, alone."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph.replay


def _own_copy_rate() -> float:
    size = min(COPY_BYTES, torch.cuda.mem_get_info()[0] // 4 // 4096 * 4096)
    source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    copy = functools.partial(torch.empty_like(source).copy_, source)
    return 2 * size / statistics.median(seconds(copy, 4) / 4 for _ in range(7)) / 1e9


def _own_link_rate() -> float:
    on_host = torch.randint(256, (COPY_BYTES // 4,), dtype=torch.uint8).pin_memory()
    copy = functools.partial(on_host.cuda().copy_, on_host, non_blocking=True)
    return on_host.nbytes / statistics.median(seconds(copy, 2) / 2 for _ in range(7)) / 1e9


def _on_rank_0(measure: Callable[[], float]) -> float:
    """While the others are idle."""
    torch.cuda.synchronize()
    largest([0])
    rate = largest([measure() if dist.get_rank() == 0 else 0])[0]
    torch.cuda.empty_cache()
    return rate


def copy_rate() -> float:
    """GB/s, read plus written, of a large copy within the GPU."""
    return _on_rank_0(_own_copy_rate)


def link_rate() -> float:
    """GB/s of a large copy from pinned host memory to the GPU."""
    return _on_rank_0(_own_link_rate)
