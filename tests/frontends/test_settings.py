import os
import re

import native_build
import pytest
from helpers import MIB, ROOT, python

from torch_mscc import _info, _library


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("PAIR_BYTES", ["1M", "1 MiB", " 1mb\r", "1024k", "1048576", "'1M'", "1.0 MB"], MIB),
        ("PAIR_BYTES", ["", "  "], 7 * MIB // 2),
        ("CACHE_BYTES", ["2.5%", "2.5 %"], -250),
        ("CACHE_BYTES", ["0", "0%", "0 GiB"], 0),
        ("PEER_ACCESS", ["True", "on", "1", "YES"], 1),
        ("PEER_ACCESS", ["False", "Off", "0", "no"], 0),
        ("TIMEOUT", ["90", "90s", "1.5 min", "90000ms"], 90_000),
        ("ALGORITHM", ["two_shot", "Two-Shot"], 2),
        ("LOG_LEVEL", ["WARN", "warning"], 1),
        ("IB_GID_INDEX", ["-1", " -1 ", ""], -1),
        ("IB_GID_INDEX", ["0", "-0"], 0),
        ("HOST_ID", ["a", "0", "node 7", "x" * 500], 1),
        ("HOST_ID", ["", " "], 0),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, name, texts, value):
    for text in texts:
        monkeypatch.setenv(f"MSCC_{name}", text)
        assert _library.setting_value(f"MSCC_{name}") == value, text


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("PAIR_BYTES", ["1,5M", "-1M", "1", "2G", "M", "1 meg", "1e6", "9" * 40]),
        ("CACHE_BYTES", ["101%", "0.05", "lots"]),
        ("PEER_ACCESS", ["2", "o"]),
        ("TIMEOUT", ["0", "1 day"]),
        ("ALGORITHM", ["ring"]),
        ("MAX_BLOCKS", ["129", "1.5", "-1"]),
        ("IB_GID_INDEX", ["-2", "256", "-", "--1", "1-"]),
    ],
)
def test_a_bad_value_is_named(monkeypatch, name, texts):
    for text in texts:
        monkeypatch.setenv(f"MSCC_{name}", text)
        with pytest.raises(ValueError, match=f'MSCC_{name} is "{text}"; it'):
            _library.setting_value(f"MSCC_{name}")


def test_lists_of_devices_are_read_as_nccl_reads_them(tmp_path):
    native_build.require("address", tmp_path)
    assert native_build.output_of("lists", "address") == "passed\n"


ONE_RANK = """
import torch.distributed as dist
for _ in range(2):
    dist.init_process_group("mscc", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("level", "warnings", "notes"), [("error", 0, 0), ("info", 1, 2)])
def test_a_misspelt_name_gets_one_warning_if_the_log_level_allows(level, warnings, notes):
    output = python("-c", ONE_RANK, env={"MSCC_ALGORITM": "staged", "MSCC_LOG_LEVEL": level}).stdout
    warning = "MSCC_ALGORITM is not a setting and is ignored; the nearest one is MSCC_ALGORITHM"
    assert (output.count(warning), output.count("rank 0 has joined group")) == (warnings, notes)


def test_a_setting_is_suggested_only_for_a_name_like_its_own():
    meant = {"BLOCKS": "MAX_BLOCKS", "timeout_ms": "TIMEOUT", "ALGO": "ALGORITHM", "NTE": "NET"}
    meant |= {"CACHE": "CACHE_BYTES", "IFNAME": "SOCKET_IFNAME", "LOG": "LOG_LEVEL"}
    typed = {f"MSCC_{stem}": f"MSCC_{known}" for stem, known in meant.items()}
    typed |= dict.fromkeys(["MSCC_REPLAY_REPEATS", "MSCC_HOME", "MSCC_"], "docs/settings.md")
    output = python("-m", "torch_mscc", "info", env=dict.fromkeys(typed, "1")).stdout
    for said in (" and is ignored;", ":"):  # by the library, and by the command
        found = re.findall(rf"(\w+) is not a setting{said}.* ([\w/.]+)\??$", output, re.M)
        assert dict(found) == typed


def test_the_reference_page_is_up_to_date():
    assert (ROOT / "docs" / "settings.md").read_text() == _info.settings_page() + os.linesep
    rows = (ROOT / "csrc/base/settings.def").read_text()
    agreed = re.findall(r"^MSCC_SETTING\((\w+),.*\bAGREED,", rows, re.MULTILINE)
    listed = _info.settings_page().partition("agree on")[2].partition("\n\n")[0]
    assert re.findall(r"`MSCC_(\w+)`", listed) == agreed
