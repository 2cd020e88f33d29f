"""When the C objects behind Python's are destroyed."""

import atexit
import contextlib
import ctypes
import itertools
import os
import sys
import weakref
from typing import Any, NoReturn, TypeVar

import torch

from torch_mscc import _abi, _backend

T = TypeVar("T")

_put_off: list[tuple[str, int | None, list[Any]]] = []
_numbers = itertools.count()
_living: "weakref.WeakSet[Owned]" = weakref.WeakSet()


def _destroy_due() -> None:
    """Destroying may wait for the GPU, which would spoil a capture."""
    if _put_off and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return
    with contextlib.suppress(IndexError):
        while True:
            destructor, address, _kept_until_now = _put_off.pop(0)
            _abi.function(destructor)(address)


def _release(process: int, destructor: str, address: int | None, kept: list[Any]) -> None:
    if process == os.getpid():
        _put_off.append((destructor, address, kept))
        _destroy_due()


class Owned:
    """A C object. What is in `kept` outlives it, also when they are collected as a cycle."""

    _ends_at_exit = True

    def __init__(self, made: ctypes.c_void_p, destructor: str, *kept: Any) -> None:
        self._as_parameter_ = made
        self._kept = list(kept)
        self._number = next(_numbers)
        self._finalizer = weakref.finalize(
            self, _release, os.getpid(), destructor, made.value, self._kept
        )
        self._finalizer.atexit = False
        _living.add(self)
        _destroy_due()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"mscc: a {type(self).__name__} cannot be copied or pickled")


class Comm(Owned):
    """An mscc_comm, which all objects that are made from it share."""

    def __init__(self, options: _abi.CommOptions) -> None:
        made = _abi.result(ctypes.c_void_p, "comm_create", ctypes.byref(options))
        super().__init__(made, "comm_destroy")
        _backend.native().watch_failures(made.value)
        self.process = os.getpid()
        self.memories: weakref.WeakSet[Any] = weakref.WeakSet()


def _own_comms() -> list[Comm]:
    return [one for one in list(_living) if isinstance(one, Comm) and one.process == os.getpid()]


def check_all() -> None:
    """Collects every communicator's error, and raises the first."""
    errors = []
    for comm in _own_comms():
        try:
            _abi.call("comm_check", comm)
        except torch.distributed.DistBackendError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def expect(value: object, kind: type[T], name: str) -> T:
    """C cannot tell one kind of object from another."""
    if isinstance(value, kind):
        return value
    given = type(value).__name__
    hint = "; call its get()" if given == "Future" else ""
    raise TypeError(f"mscc: {name} must be of type {kind.__name__}, not {given}{hint}")


@atexit.register
def _leave() -> None:
    """Peers may still need what this rank has sent. Memory stays, as tensors may be using it."""
    if _own_comms():
        _abi.load().mscc_announce_exit()
    if hasattr(sys, "last_value"):
        for comm in _own_comms():
            _abi.function("comm_abort")(comm)
    for one in sorted(_living, key=lambda one: one._number, reverse=True):
        if _abi.threads_in_calls or not one._ends_at_exit:
            one._finalizer.detach()
        else:
            one._finalizer()
            one._as_parameter_ = ctypes.c_void_p()
