"""The versions, the settings and the topology, as the report shows them."""

import collections
import os
import platform
import socket
import time
from typing import Any

import torch

from torch_mscc import _library
from torch_mscc._verify.devices import Gpu
from torch_mscc._verify.group import new_group
from torch_mscc._verify.job import Job
from torch_mscc._verify.report import Report

NETWORK = "network"


def own_host_names() -> list[str]:
    given = [os.environ.get(name, "") for name in ("MASTER_ADDR", "MSCC_HOST_ID")]
    return [*given, socket.gethostname(), socket.gethostname().partition(".")[0]]


def describe_software(job: Job, report: Report, set_aside: list[str]) -> None:
    report.heading("Software")
    report.row("date", time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()))
    report.row("torch_mscc", f"{_library.version()}, torch {torch.__version__}")
    report.row("system", f"{platform.system()} {platform.release()}, {platform.machine()}")
    if isinstance(job.device, Gpu):
        report.row("CUDA driver", job.device.driver)
    for setting in _library.settings():
        if value := os.environ.get(setting.name):
            is_free_text = setting.default == ""  # which may name a host or a folder
            report.quote(setting.name, "is set" if is_free_text else value)
    for name in set_aside:
        report.row(name, "is ignored here, so that every algorithm is checked")
    known = {setting.name for setting in _library.settings()}
    for name in sorted({*os.environ} - known):
        if name.startswith("MSCC_"):
            report.quote(name, "is not a setting")


def _spell_ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks == [*range(ranks[0], ranks[-1] + 1)]:
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Topology:
    def __init__(self, job: Job) -> None:
        found: list[Any] = []
        with new_group(job) as group:
            job.insist(lambda: found.append(group.links()))
        own = {**found[0], "name": job.device.name}
        self.links = {peer["rank"]: peer["link"] for peer in own["peers"]}
        self.ranks = job.gather(own)
        self.nodes = sorted({rank["peers"][0]["rank"] for rank in self.ranks})  # their first ranks
        self.has_nvlink = all(rank["fabric"].startswith("NVLink") for rank in self.ranks)
        gpus = collections.Counter((r["peers"][0]["rank"], r.get("bus_id")) for r in self.ranks)
        self.sharers = max(gpus.values())

    def link_of(self, peer: int) -> str:
        return str(self.links.get(peer, NETWORK))

    def _describe_rank(self, number: int, report: Report) -> None:
        rank, by_link = self.ranks[number], collections.defaultdict(list)
        for peer in rank["peers"]:
            if peer["rank"] != number:
                by_link[peer["link"], peer["obstacle"]].append(peer["rank"])
        said = [rank["name"]]
        if "bus_id" in rank:
            socket_number = "unknown" if rank["socket"] < 0 else rank["socket"]
            said += [rank["bus_id"], f"socket {socket_number}", f"{rank['nvlinks']} NVLinks"]
        report.row(f"rank {number}", ", ".join(said))
        for (link, obstacle), peers in by_link.items():
            report.row("", f"to {_spell_ranks(peers)}: {link}{obstacle and f' ({obstacle})'}")

    def _shape_of(self, first: int) -> str:
        ranks = [self.ranks[peer["rank"]] for peer in self.ranks[first]["peers"]]
        return str([(rank["name"], [peer["link"] for peer in rank["peers"]]) for rank in ranks])

    def describe(self, report: Report) -> None:
        """Of nodes that are alike, only the first."""
        nodes = f" on {len(self.nodes)} nodes" * (len(self.nodes) > 1)
        report.heading(f"Topology of {len(self.ranks)} rank{'s' * (len(self.ranks) > 1)}{nodes}")
        alike = collections.defaultdict(list)
        for first in self.nodes:
            alike[self._shape_of(first)].append(first)
        for first, *others in alike.values():
            for peer in self.ranks[first]["peers"]:
                self._describe_rank(peer["rank"], report)
            if others:
                report.row(
                    "other nodes like this one", f"those that start at {_spell_ranks(others)}"
                )
        for net in _library.choices("MSCC_NET") if nodes else ():
            if _library.stats()["bytes_sent"][net]:
                report.row("between nodes", net)
        for number, rank in enumerate(self.ranks):
            for peer in rank["peers"]:
                if peer["fault"] and peer["rank"] > number:
                    pair = f"ranks {number} and {peer['rank']}"
                    report.outcome(f"peer access of {pair}", peer["obstacle"])
