"""What `import torch` runs. Nothing that goes wrong here may break that import."""

import warnings


def register() -> None:
    try:
        import torch.distributed  # first: its own import of torch may bring us here again

        if torch.distributed.is_available():
            from torch_mscc import _backend

            _backend.register()
    except Exception as error:
        warnings.warn(f"torch_mscc could not register its backend: {error!r}", stacklevel=2)
