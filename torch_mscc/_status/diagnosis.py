"""Turns processes' reports into a job's status, as `--json` prints it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch_mscc._status.survey import Survey

Json = dict[str, Any]

NO_ID = "0" * 16  # of a group that is being made, and of a process that has not joined it
HOLDS_UP_AFTER = 0.3  # seconds; a shorter wait is part of a job's normal running
DEADLOCKED_AFTER = 1.0


def _key_of(group: Json) -> str:
    return str(group["id"] if group["id"] != NO_ID else f"{group['name']}/{group['size']}")


def jobs_in(survey: Survey) -> list[set[str]]:
    """The sets of processes that groups connect."""
    groups: dict[str, set[str]] = defaultdict(set)
    for process, report in survey.reports.items():
        for group in report["groups"]:
            groups[_key_of(group)].add(process)
    for group, members in survey.members.items():
        if group in groups:
            groups[group].update(member["process"] for member in members)
    jobs: list[set[str]] = []
    for processes in sorted(groups.values(), key=len, reverse=True):
        touched = [job for job in jobs if not job.isdisjoint(processes)]
        if len(touched) != 1 or not processes <= touched[0]:
            jobs = [job for job in jobs if job.isdisjoint(processes)] + [processes.union(*touched)]
    return jobs + [{process} for process in survey.silent.difference(*jobs)]


class Job:
    def __init__(self, survey: Survey, processes: set[str]) -> None:
        self.survey = survey
        self.reports = {
            name: survey.reports[name] for name in sorted(processes) if name in survey.reports
        }
        self.groups: dict[str, dict[str, Json]] = defaultdict(dict)  # and then by process
        for process, report in self.reports.items():
            for group in reversed(report["groups"]):
                self.groups[_key_of(group)][process] = group
        self.ranks: dict[str, int | None] = dict.fromkeys(processes)
        for key in sorted(self.groups, key=self._authority):
            self.ranks.update({process: rank for rank, process in self._members(key).items()})
        self.behind: set[str] = set()  # their GPUs have yet to reach a call that they have made
        self.waits: dict[str, list[tuple[str, Json]]] = defaultdict(list)
        for groups in self.groups.values():
            for process, group in groups.items():
                self.waits[process] += self._waits_of(process, group)

    def _authority(self, key: str) -> tuple[bool, int]:
        """A process goes by its global rank, or else by its rank in its largest group."""
        group = next(iter(self.groups[key].values()))
        return group["in_job"], group["size"]

    def _members(self, key: str) -> dict[int, str]:
        listed = {member["rank"]: member["process"] for member in self.survey.members.get(key, [])}
        return listed | {group["rank"]: process for process, group in self.groups[key].items()}

    def _waits_of(self, process: str, group: Json) -> Iterator[tuple[str, Json]]:
        for wait in group["waits"]:
            for peer in wait["for"] if wait["ns"] / 1e9 >= HOLDS_UP_AFTER else []:
                awaited = peer["process"]
                if awaited in (NO_ID, process):  # not known, or another rank of this process
                    awaited = f"{'unjoined' if awaited == NO_ID else 'thread'} {peer['rank']}"
                self.ranks.setdefault(awaited, peer["rank"])
                if peer["gpu_is_behind"]:
                    self.behind.add(awaited)
                yield awaited, {"call": wait["call"], "seconds": wait["ns"] / 1e9}

    def _state(self, process: str) -> str:
        if process in self.survey.silent:
            return "stopped" if process in self.survey.local else "stopped or cut off"
        if process.startswith("thread"):
            return "outside any call"
        if process not in self.reports:
            return "yet to join" if process.startswith("unjoined") else "ended"
        if self.waits[process]:
            return "waiting"
        if process in self.behind:
            return "in a call that its GPU has not reached"
        groups = self.reports[process]["groups"]
        return (
            "in a call"
            if any(group["in_call"] or group["waits"] for group in groups)
            else "outside any call"
        )

    def _describe(self, process: str) -> Json:
        report = self.reports.get(process, {})
        return {
            "rank": self.ranks[process],
            "state": self._state(process),
            "host": report.get("host"),
            "pid": report.get("pid", self.survey.local.get(process)),
            "last_call": report.get("last_call"),
            "last_call_seconds_ago": report.get("last_call_ns", 0) / 1e9 if report else None,
        }

    def _in_order(self, processes: Any) -> list[str]:
        return sorted(processes, key=lambda process: (self.ranks[process] or 0, process))

    def _step(self, waiter: str, awaited: str, wait: Json) -> Json:
        return {"rank": self.ranks[waiter], "waits_for": self.ranks[awaited], **wait}

    def _root_causes(self) -> Iterator[Json]:
        """Each rank at which waits end, with the longest chain of them."""
        waiters: dict[str, list[tuple[str, Json]]] = defaultdict(list)
        for process in self._in_order(self.waits):
            for awaited, wait in self.waits[process]:
                waiters[awaited].append((process, wait))
        ends = {process for process in waiters if not self.waits[process]}
        for end in self._in_order(ends | self.survey.silent & self.ranks.keys()):
            chains: dict[str, list[Json]] = {end: []}
            for awaited in (queue := [end]):
                for process, wait in waiters[awaited]:
                    if process not in chains:
                        chains[process] = [self._step(process, awaited, wait), *chains[awaited]]
                        queue.append(process)
            yield {
                **self._describe(end),
                "holds_up": len(chains) - 1,
                "chain": max(chains.values(), key=len),
            }

    def _deadlock(self) -> list[Json]:
        """A cycle of waits, among ranks none of whose chains ends anywhere."""
        stuck = {
            process: lasting
            for process, waits in self.waits.items()
            if (
                lasting := [(to, wait) for to, wait in waits if wait["seconds"] >= DEADLOCKED_AFTER]
            )
        }
        while free := [
            process for process, waits in stuck.items() if any(to not in stuck for to, _ in waits)
        ]:
            stuck = {process: stuck[process] for process in stuck.keys() - set(free)}
        walk = self._in_order(stuck)[:1]
        while walk and (awaited := stuck[walk[-1]][0][0]) not in walk:
            walk.append(awaited)
        cycle = walk[walk.index(awaited) :] if walk else []
        return [self._step(process, *stuck[process][0]) for process in cycle]

    def _waited(self, key: str) -> dict[str, dict[str, float]]:
        """The seconds that each of a group's processes has waited there for each other one."""
        members = self._members(key)
        return {
            process: {
                peer: nanoseconds / 1e9
                for rank, nanoseconds in group["waited_ns"].items()
                if (peer := members.get(int(rank)))
            }
            for process, group in self.groups[key].items()
        }

    def _stragglers(self) -> list[Json]:
        """The longest that any rank has waited for each. A rank is not to blame for the time in
        which it has waited for a third one, unless the two have waited for that one together."""
        waited: dict[str, dict[str, dict[str, float]]] = defaultdict(dict)  # by process and group
        longest: dict[tuple[str, str], tuple[float, str]] = {}  # by awaited process and group
        for key in self.groups:
            for waiter, peers in self._waited(key).items():
                waited[waiter][key] = peers
                for peer, seconds in peers.items():
                    longest[peer, key] = max(longest.get((peer, key), (0, "")), (seconds, waiter))
        late: dict[str, float] = defaultdict(float)
        for (process, key), (seconds, waiter) in longest.items():
            for other_key, peers in waited[process].items():
                shared = waited[waiter][key] if other_key == key else {}
                own = (time - shared.get(to, 0) for to, time in peers.items() if to != waiter)
                seconds -= max([0, *own])
            late[process] += max(seconds, 0)
        ranked = sorted(filter(late.get, late), key=lambda process: -late[process])
        return [{"rank": self.ranks[process], "seconds": late[process]} for process in ranked]

    def _group(self, key: str) -> Json:
        groups = sorted(self.groups[key].values(), key=lambda group: group["rank"])
        return {
            "id": key,
            **{name: groups[0][name] for name in ("name", "description", "size")},
            "suspended": any(group["suspended"] for group in groups),
            "error": next((group["error"] for group in groups if group["error"]), None),
            "ranks": [
                {
                    **{name: group[name] for name in ("rank", "calls", "bytes")},
                    "waited_for": {rank: time / 1e9 for rank, time in group["waited_ns"].items()},
                    "waits": [
                        {
                            "call": wait["call"],
                            "seconds": wait["ns"] / 1e9,
                            "for": [peer["rank"] for peer in wait["for"]],
                        }
                        for wait in group["waits"]
                    ],
                }
                for group in groups
            ],
        }

    def status(self) -> Json:
        return {
            "root_causes": list(self._root_causes()),
            "deadlock": self._deadlock(),
            "stragglers": self._stragglers(),
            "groups": [self._group(key) for key in self.groups],
            "ranks": [self._describe(process) for process in self._in_order(self.ranks)],
        }
