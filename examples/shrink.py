"""Goes on training without a killed rank, and with no restart.

    for rank in 0 1 2; do
        MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=3 RANK=$rank LOCAL_RANK=$rank \\
            python examples/shrink.py &
    done; wait

torchrun would end all ranks when one dies. Rank 0, which hosts the store, kills itself. The others
share out its samples, and must arrive at the weights that one process gets. On a shared GPU, leave
MPS off: a killed client disturbs the others.
"""

import os
import signal

import torch
import torch.distributed as dist
from ddp_transformer import choose_device

import torch_mscc

STEPS, FATAL_STEP, SAMPLES, WIDTH = 20, 8, 840, 16
MOST_FAILURES = 5  # in a row; a survivor that hangs would fail every attempt to shrink


def make_model(device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    layers = (torch.nn.Linear(WIDTH, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    return torch.nn.Sequential(*layers).to(device, torch.float64)


def gradient_of(model: torch.nn.Module, step: int, rank: int, world: int) -> torch.Tensor:
    """This rank's part of a step's gradient, as one vector."""
    generator, parameters = torch.Generator().manual_seed(step), list(model.parameters())
    samples = (
        torch.randn(SAMPLES, WIDTH, generator=generator).tensor_split(world)[rank].to(parameters[0])
    )
    loss = (model(samples) - samples.sum(1, keepdim=True).sin()).square().sum() / SAMPLES
    return torch.nn.utils.parameters_to_vector(torch.autograd.grad(loss, parameters))


def weights_of(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def descend(model: torch.nn.Module, gradient: torch.Tensor) -> None:
    torch.nn.utils.vector_to_parameters(weights_of(model) - 0.1 * gradient, model.parameters())


def regroup(model: torch.nn.Module, step: int, lost: list[int]) -> int:
    """A rank may die after only some others have finished a call with it. So all take the step and
    the weights of a survivor that has got furthest. If this raises, the model is unchanged."""
    dist.shrink_group(lost)
    own = weights_of(model)
    states = [(step, own.cpu())] * dist.get_world_size()
    dist.all_gather_object(states, states[0])
    step, weights = max(states, key=lambda state: state[0])
    torch.nn.utils.vector_to_parameters(weights.to(own), model.parameters())
    return step


def main() -> None:
    device = choose_device()
    dist.init_process_group("mscc")
    model, step, doomed = make_model(device), 0, dist.get_rank() == 0
    failures = 0
    lost: list[int] = []
    while step < STEPS:
        if doomed and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            if lost:  # inside the try, since another rank may die meanwhile
                step, lost = regroup(model, step, lost), []
            dist.all_reduce(
                gradient := gradient_of(model, step, dist.get_rank(), dist.get_world_size())
            )
            if device.type == "cuda":
                torch.cuda.synchronize()  # the error of a CUDA call comes here
        except dist.DistBackendError:
            failures, lost = failures + 1, torch_mscc.lost_ranks()
            if not lost or failures > MOST_FAILURES:
                raise
            continue
        descend(model, gradient)
        step, failures = step + 1, 0

    alone = make_model(device)
    for step in range(STEPS):
        descend(alone, gradient_of(alone, step, 0, 1))
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks finished on {device.type}, and the weights match")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
