"""What `import torch` runs. Nothing that goes wrong here may break that import."""

import contextlib
import os
import warnings

START_FOLDER = b""  # libmscc is loaded later, perhaps after the program has gone elsewhere
with contextlib.suppress(OSError):
    START_FOLDER = os.getcwdb()


def register() -> None:
    try:
        import torch.distributed  # first: its own import of torch may bring us here again

        if torch.distributed.is_available():
            from torch_mscc import _backend

            _backend.register()
    except Exception as error:
        warnings.warn(f"torch_mscc could not register its backend: {error!r}", stacklevel=2)
