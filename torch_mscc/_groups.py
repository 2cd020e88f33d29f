"""Wraps the function in which torch creates every group, for what it offers no hook for."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

NAME = "mscc"
TAKEN_OVER = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy", "gloo")

_taking_over = False

# Those of the call in progress, not all of which torch passes on to a backend.
arguments: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("arguments")


def devices() -> list[str]:
    """Parts of torch prefer any other device that a backend lists, so list only real ones."""
    return ["cpu", "cuda"] if torch.backends.cuda.is_built() else ["cpu"]


def take_over() -> None:
    global _taking_over
    _taking_over = True
    wrap()


def _substitute(config: dict[str, str]) -> str:
    """The same devices as were asked for, since torch picks where objects travel by them."""
    names = {device: NAME if name in TAKEN_OVER else name for device, name in config.items()}
    usable = {device: name for device, name in names.items() if name != NAME or device in devices()}
    return ",".join(f"{device}:{name}" for device, name in (usable or names).items())


def _repair_type(group: dist.ProcessGroup, config: dict[str, str]) -> None:
    """Up to 2.13, any plugin makes torch leave the type of a "device:backend" group undefined."""
    if torch.__version__ >= (2, 14) or group._get_backend_name() != "undefined":  # type: ignore[operator]
        return
    types = dist.ProcessGroup.BackendType
    if NAME in config.values():
        group._set_default_backend(types.CUSTOM)
    elif "gloo" in config.values():
        group._set_default_backend(types.GLOO)


def config_of(backend: Any) -> dict[str, str]:
    return {key: str(name) for key, name in c10d.BackendConfig(backend).device_backend_map.items()}


def _create_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    asked = call.arguments["backend"]
    replaced = _taking_over and any(name in TAKEN_OVER for name in config_of(asked).values())
    if replaced:
        call.arguments["backend"] = _substitute(config_of(asked))
    token = arguments.set(call.arguments)
    try:
        group, store = original(*call.args, **call.kwargs)
    finally:
        arguments.reset(token)
    if isinstance(group, dist.ProcessGroup):
        _repair_type(group, config_of(call.arguments["backend"]))
        if replaced:
            c10d._world.pg_map[group] = (asked, store)
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
    return group, store


def group_of(
    backend: Any, store: dist.Store, name: str, description: str, device: torch.device | None
) -> dist.ProcessGroup:
    """A process group around a backend of ours that torch has not made."""
    group = dist.ProcessGroup(store, backend.rank(), backend.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
    if device is not None:
        group.bound_device_id = device
    for device_type in devices():
        group._register_backend(
            torch.device(device_type), dist.ProcessGroup.BackendType.CUSTOM, backend
        )
    group._set_group_name(name)  # type: ignore[arg-type, unused-ignore]
    group._set_group_desc(description)
    return group


def wrap_function(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original, and then the arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_exported(wrappers: dict[str, Callable[..., Any]]) -> None:
    """For functions of distributed_c10d that torch.distributed has under the same name."""
    for name, wrapper in wrappers.items():
        wrap_function(c10d, name, wrapper)
        setattr(dist, name, getattr(c10d, name))


@functools.cache
def wrap() -> None:
    wrap_function(c10d, "_new_process_group_helper", _create_group)
