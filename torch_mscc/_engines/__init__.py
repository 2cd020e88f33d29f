"""The entry points that vLLM and SGLang call in each of their processes. See docs/engines.md."""

import functools
import importlib
import os

_ON = ("1", "on", "true", "yes")
_OFF = ("", "0", "off", "false", "no")


def vllm() -> None:
    _plug_in("vllm", "TORCH_MSCC_VLLM")


def sglang() -> None:
    _plug_in("sglang", "TORCH_MSCC_SGLANG")


@functools.cache
def _plug_in(engine: str, switch: str) -> None:
    value = os.environ.get(switch, "").strip().lower()
    if value in _OFF:
        return
    try:
        if value not in _ON:
            raise ValueError(f'{switch} is "{value}"; it must be on or off')
        importlib.import_module(f"{__name__}.{engine}_plugin").install()
    except Exception as error:
        # SGLang logs a plug-in's Exception and goes on with NCCL. SystemExit is not one.
        message = f"torch_mscc cannot serve {engine}: {error}. Unset {switch} to run without it."
        raise SystemExit(message) from error
