"""A plug-in changes an engine completely, or not at all. The engine's own loader calls it."""

import importlib
import importlib.metadata
import os
import sys
from pathlib import Path
from unittest import mock

import engines
import pytest

pytestmark = [
    engines.installed,
    pytest.mark.ranks(1, join=False),
    pytest.mark.parametrize("engine", engines.SWITCHES),
]

LOADERS = {"vllm": "vllm.plugins", "sglang": "sglang.srt.plugins"}
GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
# Modules with names that the plug-in replaces, and which are quick to import.
PATCHED = {"vllm": "vllm.envs", "sglang": "sglang.srt.distributed.parallel_state"}
LAST_NAMES = {
    "vllm": ("vllm/ray/ray_env.py", "DEFAULT_ENV_VAR_PREFIXES"),
    "sglang": ("sglang/srt/models/beam.py", "_beam_owns_tp_boundaries"),
}


def load(engine, switch):
    """As in a new process."""
    importlib.reload(importlib.import_module(LOADERS[engine]))
    sys.modules.pop("torch_mscc._engines", None)
    with mock.patch.dict(os.environ, {engines.SWITCHES[engine]: switch} if switch else {}):
        engines.load_plugins(engine)


def state(engine):
    return dict(vars(importlib.import_module(PATCHED[engine]))), list(sys.meta_path)


def assert_stops(engine, switch, message):
    before = state(engine)
    with pytest.raises(SystemExit, match=f"torch_mscc cannot serve {engine}: .*{message}"):
        load(engine, switch)
    assert state(engine) == before


def test_without_its_switch_a_plug_in_imports_and_changes_nothing(engine, tmp_path):
    engines.import_engine(engine, tmp_path)
    os.environ["VLLM_PLUGINS"] = "mscc"  # not those that come with vLLM
    assert "mscc" in importlib.metadata.entry_points(group=GROUPS[engine]).names
    importlib.import_module(LOADERS[engine])
    before, modules = state(engine), set(sys.modules)
    for switch in (None, "0", "Off"):
        load(engine, switch)
    assert state(engine) == before
    assert set(sys.modules) - modules == {"torch_mscc._engines"}
    assert "libmscc" not in Path("/proc/self/maps").read_text()


def test_what_it_does_not_know_stops_the_engine_with_nothing_changed(engine, tmp_path):
    package = engines.import_engine(engine, tmp_path)
    with mock.patch.object(package, "__version__", "9.1.0"):
        assert_stops(engine, "perhaps", "must be on or off")
        assert_stops(engine, "1", "this is version 9.1.0, and the plug-in knows")

    file, name = LAST_NAMES[engine]
    read_text = Path.read_text

    def renamed(path, **options):
        text = read_text(path, **options)
        return text.replace(name, "renamed") if path.match(file) else text

    with mock.patch.object(Path, "read_text", renamed):
        assert_stops(engine, "1", f"has no .*{name}")
    if engine == "vllm":
        with mock.patch.dict(os.environ, VLLM_USE_NCCL_SYMM_MEM="1"):
            assert_stops(engine, "1", "VLLM_USE_NCCL_SYMM_MEM is set")

    before = state(engine)
    with mock.patch.object(package, "__version__", f"{package.__version__}+local"):
        load(engine, "1")
    assert state(engine)[0] != before[0]
