"""torch's flight recorder, profiler and Work methods."""

import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from faults import fails, ones
from helpers import eventually, group_with, meet, python, rank, synchronize
from torch._C import _distributed_c10d as native

SUCCESS, TIMEOUT = 0, 1
has_recorder = pytest.mark.skipif(
    not hasattr(native, "FlightRecorderHook"), reason="this torch records only its own backends"
)


def is_whole(dump):
    return dump.exists() and dump.read_bytes().endswith(pickle.STOP)


def entries():
    return pickle.loads(native._dump_fr_trace(backend="mscc"))["entries"]


@has_recorder
@pytest.mark.ranks(2, fresh=True)
def test_the_flight_recorder_tells_finished_calls_from_a_pending_one(device):
    dist.all_reduce(ones(device, 3))
    dist.all_reduce(ones(device, 4), async_op=True).wait()
    if rank() == 0:
        dist.all_reduce(ones(device, 5), async_op=True)
        eventually(lambda: [one["state"] for one in entries()[:2]] == ["completed"] * 2)
        found = [(one["profiling_name"], one["input_sizes"], one["retired"]) for one in entries()]
        assert found == [("mscc:all_reduce", [[count]], count < 5) for count in (3, 4, 5)]
    meet("dumped")
    if rank() == 1:
        dist.all_reduce(ones(device, 5))


@has_recorder
@pytest.mark.ranks(3, join=False)
def test_torchfrtrace_finds_a_mismatch_in_the_dumps_of_a_failure(tmp_path):
    os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(tmp_path / "rank_")
    dist.init_process_group("mscc")
    for asynchronous in (False, True):
        dist.all_reduce(ones("cpu"), async_op=asynchronous)
    eventually(lambda: [one["state"] for one in entries()] == ["completed"] * 2)
    meet("ready")
    # A dump holds what its rank had started when the group failed, so the odd one comes last.
    work = None if rank() == 2 else dist.all_reduce(ones("cpu", 8), async_op=True)
    meet("started")
    with fails("cpu", "ranks disagree", seconds=5):
        work.wait() if work else dist.all_reduce(ones("cpu", 9))
    dist.destroy_process_group()
    eventually(lambda: is_whole(tmp_path / f"rank_{rank()}"), seconds=20)
    meet("dumped")
    if rank() == 0:
        said = python(
            "-m", "torch.distributed.flight_recorder.fr_trace", tmp_path, "--prefix", "rank_"
        ).stdout
        assert (
            "Collective sequence number: 3 has errors" in said and "SIZE_OR_SYNTAX_MISMATCH" in said
        )
        assert "[[8]]" in said and "[[9]]" in said and said.count("has errors") == 1


@pytest.mark.ranks(2)
def test_a_profiler_event_spans_an_asynchronous_call_and_has_its_shapes():
    with torch.profiler.profile(record_shapes=True) as profile:
        meet("profiling")
        time.sleep(0.3 * rank())
        work = dist.all_reduce(torch.ones(3, 5), async_op=True)
        meet("started")
        work.wait()
        dist.broadcast(torch.ones(7), 0)
    events = {event.name: event for event in profile.events()}
    assert events["mscc:all_reduce"].input_shapes == [[3, 5]]
    assert events["mscc:broadcast"].input_shapes == [[7]]
    assert rank() == 1 or events["mscc:all_reduce"].time_range.elapsed_us() > 150_000


@pytest.mark.gpu
@pytest.mark.ranks(2, fresh=True)
def test_the_profiler_draws_a_call_over_its_kernel(device):
    dist.all_reduce(tensor := torch.ones(3, 5, device=device))
    with torch.profiler.profile(record_shapes=True) as profile:
        meet("profiling")
        time.sleep(0.3 * rank())
        dist.all_reduce(tensor, async_op=True).wait()
        synchronize(device)
    events = [event for event in profile.events() if event.name == "mscc:all_reduce"]
    assert [[3, 5]] in [event.input_shapes for event in events]
    assert rank() == 1 or max(event.time_range.elapsed_us() for event in events) > 150_000


@pytest.mark.ranks(2)
def test_a_work_has_a_result_and_a_duration(device):
    with group_with() as group:
        group._enable_collectives_timing()
        dist.all_reduce(tensor := ones(device), group=group)
        synchronize(device)
        meet("ready")
        if rank() == 1:
            meet("asked")
            time.sleep(0.2)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        result = work.get_future_result()
        if rank() == 0:
            with pytest.raises(dist.DistBackendError, match="once it has finished"):
                work._get_duration()
            assert not result.done()
            meet("asked")
        assert result.wait() == SUCCESS
        assert rank() == 1 or 150 < work._get_duration() < 2000
        work.wait()
        operation = dist.P2POp(dist.isend if rank() == 0 else dist.irecv, tensor, 1 - rank(), group)
        (batch,) = dist.batch_isend_irecv([operation])
        assert batch.get_future_result().wait() == SUCCESS and batch._get_duration() >= 0
        batch.wait()


@pytest.mark.ranks(2)
def test_a_works_result_shows_a_time_out(device):
    with group_with(exit_on_error="off") as group:
        dist.all_reduce(tensor := ones(device), group=group)
        if rank() == 0:
            group._get_backend(tensor.device).options._timeout = timedelta(seconds=0.3)
            assert (
                dist.all_reduce(tensor, group=group, async_op=True).get_future_result().wait()
                == TIMEOUT
            )
        meet("timed out")


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_a_pending_result_does_not_disturb_a_capture(device):
    dist.all_reduce(tensor := ones(device))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        other, graph = ones(device).add_(1), torch.cuda.CUDAGraph()
        if rank() == 1:
            meet("captured")
        work = dist.all_reduce(tensor, async_op=True)
        result = work.get_future_result()
        if rank() == 0:
            graph.capture_begin()
            other.add_(1)
            time.sleep(0.1)
            graph.capture_end()
            meet("captured")
        work.wait()
    assert result.wait() == SUCCESS
