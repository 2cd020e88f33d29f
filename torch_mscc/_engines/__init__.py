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


def is_on(switch: str) -> bool:
    value = os.environ.get(switch, "").strip().lower()
    if value not in (*_ON, *_OFF):
        raise ValueError(f'{switch} is "{value}"; it must be on or off')
    return value in _ON


@functools.cache
def _plug_in(engine: str, switch: str) -> None:
    try:
        if is_on(switch):
            importlib.import_module(f"{__name__}.{engine}_plugin").install()
    except Exception as error:
        # SGLang logs a plug-in's Exception and goes on with NCCL. SystemExit is not one.
        message = f"torch_mscc cannot serve {engine}: {error}. Unset {switch} to run without it."
        raise SystemExit(message) from error
