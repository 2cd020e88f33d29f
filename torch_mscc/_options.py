"""Turns the options that a program made for NCCL, gloo or us into this backend's."""

import os
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from torch.distributed import constants

_NETS = {"socket": "tcp", "ib": "verbs"}
_MOST_BLOCKS = 128
# These are honoured elsewhere, or torch fills them in.
_NOT_REPORTED = {"backend", "config", "enable_reconfigure", "global_ranks_in_group", "group_desc"}
_NOT_REPORTED |= {"group_name", "is_high_priority_stream", "split_color", "split_from"}

_said: set[str] = set()


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        warnings.warn(f"mscc: {text}", stacklevel=1)


def _changed_fields(given: Any) -> Iterator[tuple[str, Any]]:
    """Those that differ from a new object's."""
    try:
        usual = type(given)()
    except TypeError:
        say_once(f"options of type {type(given).__name__} are ignored")
        return
    for name in dir(given):
        value = None if name.startswith("__") else getattr(given, name, None)
        if value is not None and not callable(value) and value != getattr(usual, name, None):
            yield name, value


def _setting_for(field: str, value: Any) -> tuple[str, object] | None:
    if field == "max_ctas" and value > 0:
        return "MSCC_MAX_BLOCKS", min(value, _MOST_BLOCKS)
    if field == "traffic_class" and 0 <= value <= 255:
        return "MSCC_IB_TRAFFIC_CLASS", value
    if field == "net_name" and value.lower() in _NETS:
        return "MSCC_NET", _NETS[value.lower()]
    return None


def _defaults_of(config: Any) -> Iterator[str]:
    for field, value in _changed_fields(config):
        if (setting := _setting_for(field, value)) is None:
            say_once(f"the option config.{field} = {value!r} cannot be honoured, and is ignored")
        elif os.environ.get(setting[0], "").strip():
            say_once(f"the option config.{field} gives way to {setting[0]}")
        else:
            yield "{}={}".format(*setting)


def _timeout_of(own: timedelta, argument: timedelta) -> timedelta:
    """torch fills in a default where the program has given no `timeout`."""
    if argument in (own, constants.default_pg_timeout, constants.default_pg_nccl_timeout):
        return own
    say_once("the option _timeout gives way to the argument `timeout`")
    return argument


def apply(given: Any, options: Any) -> None:
    """`options` is ours, and has its timeout."""
    if given is None:
        return
    options.is_high_priority_stream = bool(getattr(given, "is_high_priority_stream", False))
    if isinstance(given, type(options)):
        options.defaults = given.defaults
        if given._timeout != constants.default_pg_timeout:
            options._timeout = _timeout_of(given._timeout, options._timeout)
        return
    if hasattr(given, "config"):
        options.defaults = list(_defaults_of(given.config))
    for field, value in _changed_fields(given):
        if field == "_timeout":
            options._timeout = _timeout_of(value, options._timeout)
        elif field not in _NOT_REPORTED:  # its value may be a key
            say_once(f"the option {field} cannot be honoured, and is ignored")
