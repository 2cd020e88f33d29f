"""The package's own exceptions."""


class ArgumentError(ValueError, RuntimeError):
    """Bad input. NCCL and gloo raise one of these two classes or the other, so it is both."""

    __module__ = "torch_mscc"


def fault_saying(text: bytes) -> type[Exception]:
    """A DistBackendError that needs no argument: another thread can be sent only a class."""
    from torch.distributed import DistBackendError

    message = f"mscc: {text.decode(errors='replace')}"

    class Fault(DistBackendError):  # type: ignore[misc, unused-ignore]
        def __init__(self, *given: object) -> None:
            super().__init__(*given or [message])

        def __reduce__(self) -> tuple[type[Exception], tuple[object, ...]]:
            return DistBackendError, self.args

    Fault.__module__ = DistBackendError.__module__
    Fault.__name__ = Fault.__qualname__ = DistBackendError.__name__
    return Fault
