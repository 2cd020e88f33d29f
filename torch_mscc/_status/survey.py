"""Asks every process of a job for its report. docs/status.md has the protocol."""

import asyncio
import json
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

MOST_AT_ONCE = 512  # below the usual limit on descriptors
COPYING_TAKES = 0.05  # a first inquiry makes a process fetch its GPU's figures


@dataclass
class Survey:
    """All is by the library's id for a process, or for a group."""

    local: dict[str, int]  # pids
    patience: float
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    silent: set[str] = field(default_factory=set)  # they exist, or may, and have not answered
    members: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    _addresses: dict[str, dict[str, Any]] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MOST_AT_ONCE))

    async def _exchange(self, process: str, subject: str) -> Any:
        request, loop = subject.encode().ljust(8, b"\0"), asyncio.get_running_loop()
        remote = {} if process in self.local else self._addresses[process]
        family, kind, address = socket.AF_UNIX, socket.SOCK_SEQPACKET, f"\0mscc-{process}"
        target: Any = address
        if "address" in remote:
            host, _, port = remote["address"].rpartition(":")
            family, kind, _, _, target = socket.getaddrinfo(
                host.strip("[]"), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
            )[0]
            request = bytes.fromhex(remote["credentials"]) + request
        with socket.socket(family, kind) as connection:
            connection.setblocking(False)
            await loop.sock_connect(connection, target)
            await loop.sock_sendall(connection, request)
            answer = bytearray()
            while packet := await loop.sock_recv(connection, 1 << 16):
                answer += packet
        return json.loads(answer.decode(errors="replace"))

    async def _ask(self, process: str, subject: str) -> Any:
        """None if there is no answer. A process that refuses the connection has ended."""
        async with self._turns:
            try:
                return await asyncio.wait_for(self._exchange(process, subject), self.patience)
            except ConnectionRefusedError:
                return None
            except (OSError, ValueError, asyncio.TimeoutError):
                self.silent.add(process)
                return None

    async def _learn_members(self, process: str) -> list[str]:
        """Of its groups that no other process has been asked about."""
        new = {group["id"] for group in self.reports[process]["groups"]} - self.members.keys()
        self.members.update({group: [] for group in new})
        answer = await self._ask(process, "members") if new else None
        members = {group: (answer or {}).get(group, []) for group in new}
        self.members.update(members)
        found = {member["process"]: member for group in members.values() for member in group}
        self._addresses.update(
            {
                name: member
                for name, member in found.items()
                if "address" in member or name not in self._addresses
            }
        )
        return list(found)

    async def _visit(self, process: str) -> None:
        if (report := await self._ask(process, "report")) is not None:
            self.reports[process] = report
            await self.visit(await self._learn_members(process))

    async def visit(self, processes: Iterable[str]) -> None:
        """And all that share a group with them, and so on."""
        new = set(processes) - self._asked
        self._asked |= new
        await asyncio.gather(*map(self._visit, new))

    async def refresh(self) -> None:
        """A second round is closer to one moment, and has the GPUs' latest figures."""
        await asyncio.sleep(COPYING_TAKES)
        answers = await asyncio.gather(*(self._ask(process, "report") for process in self.reports))
        self.reports.update({report["process"]: report for report in answers if report})
        self.silent -= self.reports.keys()


async def take(local: dict[str, int], first: list[str], patience: float) -> Survey:
    """If those that are asked first are stopped, only other processes can tell of their job."""
    survey = Survey(local, patience)
    await survey.visit(first)
    if not survey.reports:
        await survey.visit(local)
    await survey.refresh()
    return survey
