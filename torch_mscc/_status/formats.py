"""A job's status for people, and for Prometheus."""

from collections.abc import Iterator

from torch_mscc._status.diagnosis import Json

MOST_LISTED = 8
LEAST_LATENESS = 0.001  # seconds
JOINING_ADVICE = (
    "Check that it has started, and that it does not run another backend, such as NCCL or gloo."
)


def _name(rank: Json) -> str:
    place = ", ".join(filter(None, (rank["host"], rank["pid"] and f"pid {rank['pid']}")))
    return ("a rank" if rank["rank"] is None else f"rank {rank['rank']}") + (
        f" ({place})" if place else ""
    )


def _span(values: list[int], unit: float = 1, form: str = ",.0f") -> str:
    least, most = (format(value / unit, form) for value in (min(values), max(values)))
    return least if least == most else f"{least} to {most}"


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - MOST_LISTED} more" if len(ranks) > MOST_LISTED else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:MOST_LISTED]))}{more}"


def _steps(chain: list[Json]) -> Iterator[str]:
    for step in chain:
        yield "  rank {rank} has waited {seconds:.1f} s for rank {waits_for} in {call}".format(
            **step
        )


def _group_lines(group: Json) -> Iterator[str]:
    ranks, description = group["ranks"], f', "{group["description"]}"' * bool(group["description"])
    yield (
        f"Group {group['name']}{description}: {group['size']} ranks, "
        f"{_span([rank['calls'] for rank in ranks])} calls, "
        f"{_span([rank['bytes'] for rank in ranks], 1 << 20, ',.1f')} MiB a rank"
        + ", suspended"
        * group["suspended"]
    )
    if group["error"]:
        yield f"  has failed: {group['error']}"
    waiting: dict[str, list[int]] = {}
    for rank in ranks:
        for wait in rank["waits"]:
            waiting.setdefault(wait["call"], []).append(rank["rank"])
    for call, waiters in list(waiting.items())[:MOST_LISTED]:
        yield f"  waiting in {call}: {_listed(waiters)}"


def _lines(job: Json) -> Iterator[str]:
    for cause in job["root_causes"][:MOST_LISTED]:
        verb = "has" if cause["state"] in ("ended", "yet to join") else "is"
        yield f"Root cause: {_name(cause)} {verb} {cause['state']}"
        if cause["last_call"]:
            yield "  it last entered {last_call}, {last_call_seconds_ago:.1f} s ago".format(**cause)
        yield from _steps(cause["chain"])
        if cause["state"] == "yet to join":
            yield f"  {JOINING_ADVICE}"
    if job["deadlock"]:
        ranks = [step["rank"] for step in job["deadlock"]]
        yield f"Root cause: {_listed(ranks)} wait for each other"
        yield from _steps(job["deadlock"])
    if not job["root_causes"] and not job["deadlock"]:
        yield "No rank is holding the job up now"
    if late := [one for one in job["stragglers"][:MOST_LISTED] if one["seconds"] >= LEAST_LATENESS]:
        yield "Stragglers: " + ", ".join(
            f"rank {one['rank']} ({one['seconds']:.3f} s)" for one in late
        )
    for group in job["groups"]:
        yield from _group_lines(group)


def text(jobs: list[Json]) -> str:
    """Users' names may hold anything, so what a terminal would obey is escaped."""

    def printable(line: str) -> str:
        return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)

    return "\n\n".join("\n".join(map(printable, _lines(job))) for job in jobs)


METRICS = {
    "mscc_calls_total": ("counter", "Calls that a rank has made in a group."),
    "mscc_bytes_total": ("counter", "The size of those calls."),
    "mscc_waited_seconds_total": ("counter", "How long they have waited for a peer."),
    "mscc_wait_seconds": ("gauge", "How long the oldest of them has been waiting now."),
    "mscc_straggler_seconds": ("gauge", "How long others have waited for a rank by its own doing."),
    "mscc_root_cause": ("gauge", "1 for a rank that is holding the job up now."),
}


def _samples(job: Json) -> Iterator[tuple[str, Json, float]]:
    of_job = {
        "job_id": max(job["groups"], key=lambda group: group["size"], default={"id": ""})["id"]
    }
    for group in job["groups"]:
        of_group = {
            **of_job,
            "group_id": group["id"],
            "group": group["name"],
            "description": group["description"],
        }
        for rank in group["ranks"]:
            labels = {**of_group, "rank": rank["rank"]}
            yield "mscc_calls_total", labels, rank["calls"]
            yield "mscc_bytes_total", labels, rank["bytes"]
            yield (
                "mscc_wait_seconds",
                labels,
                max((wait["seconds"] for wait in rank["waits"]), default=0),
            )
            for peer, seconds in rank["waited_for"].items():
                yield "mscc_waited_seconds_total", {**labels, "peer": peer}, seconds
    for straggler in job["stragglers"]:
        yield "mscc_straggler_seconds", {**of_job, "rank": straggler["rank"]}, straggler["seconds"]
    for cause in (
        *job["root_causes"],
        *({**step, "state": "deadlocked"} for step in job["deadlock"]),
    ):
        yield "mscc_root_cause", {**of_job, "rank": cause["rank"], "state": cause["state"]}, 1


def prometheus(jobs: list[Json]) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    series: dict[str, dict[str, float]] = {name: {} for name in METRICS}
    for name, labels, value in (sample for job in jobs for sample in _samples(job)):
        pairs = ",".join(f'{key}="{str(text).translate(escapes)}"' for key, text in labels.items())
        series[name].setdefault(pairs, value)  # jobs that share a group repeat rank numbers
    lines = []
    for name, (kind, summary) in METRICS.items():
        lines += [f"# HELP {name} {summary}", f"# TYPE {name} {kind}"]
        lines += [f"{name}{{{pairs}}} {value}" for pairs, value in series[name].items()]
    return "\n".join(lines)
