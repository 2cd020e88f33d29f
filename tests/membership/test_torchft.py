"""Training under the real torchft package."""

import importlib.util
import multiprocessing.connection
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from worlds import CONTEXT

import torch_mscc

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torchft"), reason="needs torchft")
TIMEOUT = timedelta(seconds=30)


def replica(name, device, lighthouse, pipe, dies):
    """Says after each step how far it is, with how many replicas, and its weights."""
    import torchft

    from torch_mscc.torchft import ProcessGroupMSCC

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1).to(device)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=ProcessGroupMSCC(TIMEOUT),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        replica_id=name,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        hostname="127.0.0.1",
        timeout=TIMEOUT,
    )
    parallel = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0.01))
    torch.manual_seed(os.getpid())
    together = 0
    while not pipe.poll(0.01):
        optimizer.zero_grad()
        manager.wait_quorum()
        if dies and together == 3:
            os.kill(os.getpid(), signal.SIGKILL)  # the other is in its all-reduce, or about to be
        inputs = torch.randn(16, 4, device=device)
        (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        step = manager.current_step()
        optimizer.step()
        if manager.current_step() > step:
            together += manager.num_participants() == 2
            served = sum(torch_mscc.stats()["calls"][device].values())
            pipe.send(
                (manager.current_step(), manager.num_participants(), model.weight.tolist(), served)
            )
    os._exit(0)


@pytest.mark.kills
def test_training_survives_a_replicas_death_and_return(device):
    from torchft._torchft import LighthouseServer

    lighthouse = LighthouseServer(
        "127.0.0.1:0", min_replicas=1, join_timeout_ms=200, heartbeat_timeout_ms=1000
    )
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    processes, steps = [], {}

    def start(name, dies=False):
        ours, theirs = CONTEXT.Pipe()
        processes.append(
            CONTEXT.Process(target=replica, args=(name, device, address, theirs, dies))
        )
        processes[-1].start()
        steps[ours] = {}
        return steps[ours]

    def follow_until(condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert processes[0].is_alive() and time.monotonic() < deadline
            for pipe in multiprocessing.connection.wait(steps, 0.1):
                try:
                    step, *state = pipe.recv()
                    steps[pipe][step] = state
                except EOFError:
                    del steps[pipe]

    try:
        steady, doomed = start("steady"), start("doomed", dies=True)
        follow_until(
            lambda: doomed and not processes[1].is_alive() and max(steady) > max(doomed) + 3
        )
        assert steady[max(steady)][0] == 1
        returned = start("returned")
        shared = lambda other: [step for step in other if other[step][0] == 2 and step in steady]  # noqa: E731
        follow_until(lambda: len(shared(returned)) >= 5)
    finally:
        for process in processes:
            process.kill()
        lighthouse.shutdown()
    for other in (doomed, returned):
        first, *_, last = shared(other)
        assert all(other[step][1] == steady[step][1] for step in shared(other))
        assert other[last][1] != other[first][1]
        assert other[last][2] - other[first][2] >= len(shared(other)) - 1
