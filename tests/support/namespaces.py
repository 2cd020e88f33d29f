"""Nodes on one machine: network namespaces that a bridge joins. They reach nothing else.

    python tests/support/namespaces.py [--ipv6] [--decoy] 1+3 SCRIPT ARGS...

runs a script under torchrun, here with one rank on the first node and three on the second. The
status is 1 if a node fails, and 77 if no namespace can be made.
"""

import argparse
import contextlib
import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

INTERFACE, DECOY = "eth0", "decoy0"
PORT = 29500  # free, since the nodes are new
GRACE_SECONDS = 15  # for nodes to end by themselves once one has failed
# `ip netns exec` gives its command mounts of its own, so the machine never sees these.
WITH_OWN_NAMES = """
for file in hosts nsswitch.conf; do
    [ ! -e /etc/$file ] || mount --bind "$0/$file" /etc/$file || exit
done
exec "$@"
"""


def _ip(namespace, *commands):
    script = "\n".join(commands) + "\n"
    done = subprocess.run(
        ["ip", "-n", namespace, "-batch", "-"], input=script, text=True, capture_output=True
    )
    if done.returncode:
        raise OSError(f"ip failed: {' '.join(done.stderr.split())}")


def _remove(namespace):
    """torchrun gives each rank a session of its own, so only the namespace knows them all."""
    inside = subprocess.run(["ip", "netns", "pids", namespace], text=True, capture_output=True)
    for process in inside.stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", namespace], capture_output=True)


class Nodes:
    """A context manager. Each node has `INTERFACE`, with an address of one family.

    With `decoy` each also has `DECOY`, which comes first, has the default route and leads nowhere.
    Names come from the file `hosts` alone, since torch would wait for a name server in vain.
    """

    def __init__(self, count, ipv6=False, decoy=False):
        self.ipv6, self.decoy = ipv6, decoy
        self.hub = f"mscc-{os.getpid()}-{secrets.token_hex(3)}"
        self.names = [f"{self.hub}-{node}" for node in range(count)]

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            for name in (self.hub, *self.names):
                undo.callback(_remove, name)
                made = subprocess.run(["ip", "netns", "add", name], text=True, capture_output=True)
                if made.returncode:
                    raise OSError(f"ip failed: {' '.join(made.stderr.split())}")
            _ip(self.hub, "link add hub type bridge", "link set hub up")
            for node in range(len(self.names)):
                self._plug_in(node)
            self._write_names(Path(undo.enter_context(tempfile.TemporaryDirectory())))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def _write_names(self, folder):
        lines = ["127.0.0.1 localhost", "::1 localhost", f"127.0.1.1 {socket.gethostname()}"]
        for node in range(len(self.names)):
            lines.append(f"{self.address(node)} node{node}")
            if not self.ipv6:  # as the store's socket sees it
                lines.append(f"::ffff:{self.address(node)} mapped{node}")
        self.hosts = folder / "hosts"
        self.hosts.write_text("\n".join(lines) + "\n")
        (folder / "nsswitch.conf").write_text("hosts: files\n")

    def _plug_in(self, node):
        self.ip(node, "link set lo up")
        if self.decoy:
            self.ip(
                node,
                f"link add {DECOY} type veth peer name stub{node} netns {self.hub}",
                f"address add {self.decoy_address(node)}/24 dev {DECOY}",
                f"link set {DECOY} up",
                f"route add default dev {DECOY}",
            )
            _ip(self.hub, f"link set stub{node} up")
        self.ip(
            node,
            f"link add {INTERFACE} type veth peer name port{node} netns {self.hub}",
            f"address add {self.address(node)}/{'64 nodad' if self.ipv6 else 24} dev {INTERFACE}",
            f"link set {INTERFACE} up",
        )
        _ip(self.hub, f"link set port{node} master hub up")
        for interface in [INTERFACE, *[DECOY] * self.decoy]:
            self._await_carrier(node, interface)

    def _await_carrier(self, node, interface):
        """The kernel may take a second to notice."""
        command = ["ip", "-n", self.names[node], "link", "show", interface]
        deadline = time.monotonic() + 10
        while b"state UP" not in subprocess.check_output(command):
            if time.monotonic() > deadline:
                raise OSError(f"{interface} of node {node} did not come up")
            time.sleep(0.02)

    def address(self, node):
        return f"fd77::{node + 1}" if self.ipv6 else f"10.77.0.{node + 1}"

    def decoy_address(self, node):
        return f"10.78.{node}.1"

    def ip(self, node, *commands):
        _ip(self.names[node], *commands)

    def prefix(self, node):
        """What to put before a command, so that it runs on that node."""
        enter = [shutil.which("ip"), "netns", "exec", self.names[node]]
        return [*enter, "sh", "-c", WITH_OWN_NAMES, str(self.hosts.parent)]

    def cut_command(self, node):
        """For `cut` from within a script."""
        return ["ip", "-n", self.hub, "link", "set", f"port{node}", "nomaster"]

    def cut(self, node):
        """Its packets vanish from now on, as behind a dead switch. No interface goes down."""
        subprocess.run(self.cut_command(node), check=True)

    def mend_command(self, node):
        return ["ip", "-n", self.hub, "link", "set", f"port{node}", "master", "hub"]

    def mend(self, node):
        subprocess.run(self.mend_command(node), check=True)

    def _launcher(self, ranks, node):
        host = f"[{self.address(0)}]" if self.ipv6 else self.address(0)
        options = f"--nnodes={len(ranks)} --node-rank={node} --nproc-per-node={ranks[node]}"
        options += f" --master-addr={host} --master-port={PORT} --local-addr={self.address(node)}"
        return [*self.prefix(node), sys.executable, "-m", "torch.distributed.run", *options.split()]

    def torchrun(self, ranks, *arguments, env=None, seconds=400, capture=True):
        """Runs `ranks[node]` ranks on each node. Returns a CompletedProcess for each, with both
        streams in `stdout`. One that had to be ended has a negative code."""
        defaults = {"OMP_NUM_THREADS": "1", **os.environ, "GLOO_SOCKET_IFNAME": INTERFACE}
        for name in ("MSCC_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # of the machine, not of a node
            defaults.pop(name, None)
        with contextlib.ExitStack() as stack:
            logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in ranks]
            agents = []
            for node, log in enumerate(logs):
                command = [*self._launcher(ranks, node), *map(str, arguments)]
                streams = {"stdout": log, "stderr": log} if capture else {}
                agents.append(subprocess.Popen(command, env=defaults | (env or {}), **streams))
                stack.callback(_end, agents[-1])
            _await(agents, time.monotonic() + seconds)
            results = []
            for agent, log in zip(agents, logs, strict=True):
                code = _end(agent)
                log.seek(0)
                results.append(subprocess.CompletedProcess(agent.args, code, log.read()))
        return results


def _await(agents, deadline):
    while None in (codes := [agent.poll() for agent in agents]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(0.05)


def _end(agent):
    if agent.poll() is not None:
        return agent.returncode
    agent.terminate()  # which it passes on to its ranks
    try:
        agent.wait(5)
    except subprocess.TimeoutExpired:
        agent.kill()
        agent.wait()
    return -signal.SIGTERM


@functools.cache
def obstacle(ipv6=False):
    """Why there can be no nodes here, or None."""
    if os.geteuid() != 0:
        return "network namespaces need root"
    if not shutil.which("ip"):
        return "network namespaces need ip, of iproute2"
    try:
        with Nodes(1, ipv6) as made:
            tried = subprocess.run([*made.prefix(0), "true"], text=True, capture_output=True)
        return f"cannot enter a network namespace: {tried.stderr}" if tried.returncode else None
    except OSError as error:
        return f"cannot make network namespaces: {error}"


def nodes(count, ipv6=False, decoy=False):
    """`Nodes` for a test, which is skipped if there can be none."""
    if reason := obstacle(ipv6):
        import pytest

        pytest.skip(reason)
    return Nodes(count, ipv6, decoy)


def torchrun(ranks, *arguments, ipv6=False, decoy=False, check=True, **options):
    """As `helpers.torchrun`, with a list such as [1, 3], on nodes of its own."""
    with nodes(len(ranks), ipv6, decoy) as made:
        results = made.torchrun(ranks, *arguments, **options)
    output = "".join(result.stdout for result in results)
    code = int(any(result.returncode for result in results))
    assert not check or code == 0, output
    return subprocess.CompletedProcess(arguments, code, output)


def _layout(text):
    ranks = [int(part) if part.isdecimal() else 0 for part in text.split("+")]
    if 0 in ranks:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 1+3")
    return ranks


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ipv6", action="store_true")
    parser.add_argument("--decoy", action="store_true")
    parser.add_argument("--seconds", type=float, default=1800, help="default: %(default)s")
    parser.add_argument("ranks", type=_layout)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.command:
        parser.error("there is no script")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the nodes are removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if reason := obstacle(given.ipv6):
        print(reason, file=sys.stderr)
        return 77
    with Nodes(len(given.ranks), given.ipv6, given.decoy) as made:
        results = made.torchrun(given.ranks, *given.command, seconds=given.seconds, capture=False)
    for node, result in enumerate(results):
        if result.returncode:
            print(f"node {node} ended with status {result.returncode}", file=sys.stderr)
    return int(any(result.returncode for result in results))


if __name__ == "__main__":
    sys.exit(main())
