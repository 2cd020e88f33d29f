"""Which verbs port and GID a rank takes, on nodes whose sysfs is made up."""

import native_build
import pytest


class Node:
    """A device's place is its NUMA node and the bridges above it, from the PCI root down."""

    def __init__(self, program, sysfs):
        self.program, self.sysfs, self.gpus, self.adapters = program, sysfs, [], []

    def write(self, path, text):
        (self.sysfs / path).parent.mkdir(parents=True, exist_ok=True)
        (self.sysfs / path).write_text(f"{text}\n")

    def add_device(self, link, numa_node, bridges, address):
        folder = f"devices/pci{bridges}/{address}"
        self.write(f"{folder}/numa_node", numa_node)
        (self.sysfs / link).parent.mkdir(parents=True, exist_ok=True)
        (self.sysfs / link).symlink_to(self.sysfs / folder)

    def add_gpu(self, numa_node, bridges):
        address = f"0000:{0xA0 + len(self.gpus):x}:00.0"
        self.add_device(f"bus/pci/devices/{address}", numa_node, bridges, address)
        self.write(f"bus/pci/devices/{address}/vendor", "0x10de")
        self.write(f"bus/pci/devices/{address}/class", "0x030200")
        self.gpus.append(address.upper())  # as CUDA spells it

    def add_adapter(self, name, numa_node, bridges, gigabits=200, layer="InfiniBand"):
        address = f"0000:{0xC0 + len(self.adapters):x}:00.0"
        self.add_device(f"class/infiniband/{name}/device", numa_node, bridges, address)
        self.write(f"class/infiniband/{name}/ports/1/link_layer", layer)
        self.write(f"class/infiniband/{name}/ports/1/rate", f"{gigabits} Gb/sec (4X)")
        self.adapters.append(name)

    def ask(self, *arguments):
        done = native_build.run(self.program, self.sysfs, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def is_direct(self, adapter, gpu=0, coherent=False):
        return self.ask("direct", self.gpus[gpu], int(coherent), adapter) == "yes"

    def choices(self, gpus=None):
        ranks = enumerate(gpus or self.gpus)
        return [self.ask("port", gpu, rank, *self.adapters) for rank, gpu in ranks]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    native_build.require("address", tmp_path_factory.mktemp("adapters"))
    return native_build.build("adapters", "address")


@pytest.fixture
def node(program, tmp_path):
    return Node(program, tmp_path)


def test_each_gpu_takes_the_adapter_on_its_switch(node):
    for name, bridges in {"a": "0/up/1", "b": "0/up/10", "c": "1/up/1"}.items():
        node.add_adapter(name, 0, bridges)
    for bridges in ("1/up/1", "0/up/10", "0/up/1"):
        node.add_gpu(0, bridges)
    assert node.choices() == ["c", "b", "a"]


def test_gpus_share_the_adapter_of_their_numa_node(node):
    node.add_adapter("a", 0, "0/up")
    node.add_adapter("b", 1, "8/up")
    for numa_node, bridges in ((0, "1/up"), (0, "2/up"), (1, "9/up"), (1, "a/up")):
        node.add_gpu(numa_node, bridges)
    assert node.choices() == ["a", "a", "b", "b"]


def test_ranks_spread_over_adapters_that_are_equally_near(node):
    node.add_adapter("a", 0, "0/up/1")
    node.add_adapter("far", 1, "8/up/1")
    node.add_adapter("b", 0, "0/up/2")
    for port in range(3, 7):
        node.add_gpu(0, f"0/up/{port}")
    assert node.choices() == ["a", "b", "a", "b"]
    assert node.choices(["host"] * 4) == ["a", "b", "a", "b"]  # as its rank's GPU is likely to
    assert node.choices(["0000:ff:00.0"] * 2) == ["a", "far"]  # a GPU that sysfs hides


def test_a_gpu_has_its_own_adapter_also_as_the_only_one_of_its_group(node):
    node.write("bus/pci/devices/0000:00:00.0/vendor", "0x10de")  # an NVSwitch
    node.write("bus/pci/devices/0000:00:00.0/class", "0x068000")
    for number in range(8):
        node.add_adapter(str(number), number // 4, f"{number}a")
        node.add_gpu(number // 4, f"{number}b")
    assert [node.choices([gpu])[0] for gpu in node.gpus] == node.adapters


@pytest.mark.parametrize(
    ("near", "chosen"),
    [({"layer": "Ethernet"}, "far"), ({"gigabits": 25}, "far"), ({"gigabits": 100}, "near")],
)
def test_a_port_of_a_lesser_fabric_is_passed_over(node, near, chosen):
    node.add_adapter("near", 0, "0/up", **near)
    node.add_adapter("far", 1, "8/up")
    node.add_gpu(0, "0/up")
    assert node.choices() == [chosen]
    assert node.choices(["host"] * 2) == [chosen] * 2


def test_without_gpus_ranks_spread_over_all_adapters(node):
    for name, numa_node in {"a": 0, "b": 1, "c": 0}.items():
        node.add_adapter(name, numa_node, f"{numa_node}/up/{name}")
    assert node.choices(["host"] * 4) == ["a", "b", "c", "a"]


@pytest.mark.parametrize(
    ("gpus", "ports", "chosen"),
    [(1, 2, ["0+1"]), (2, 8, ["0+1+2+3", "4+5+6+7"]), (1, 5, ["0+1+2+3"]), (2, 3, ["0", "1"])],
)
def test_gpus_divide_the_ports_of_their_switch(node, monkeypatch, gpus, ports, chosen):
    node.add_adapter("other", 0, "1/up/0")
    for number in range(ports):
        node.add_adapter(str(number), 0, f"0/up/{number}")
    for number in range(gpus):
        node.add_gpu(0, f"0/up/1{number}")
    assert node.choices() == chosen
    monkeypatch.setenv("NCCL_IB_MERGE_NICS", "0")
    assert node.choices() == [names[0] for names in chosen]


def test_ports_beyond_a_switch_are_not_merged(node):
    node.add_adapter("a", 0, "0/up")
    node.add_adapter("b", 0, "1/up")
    node.add_gpu(0, "2/up")
    assert node.choices() == ["a"]


DISTANCES = {
    "pix": (0, "0/port/up/b"),
    "pxb": (0, "0/port/up/b/up/c"),
    "phb": (0, "0/other"),
    "sys": (1, "8/port"),
}


@pytest.mark.parametrize(
    ("level", "reached"), [(None, 2), ("LOC", 0), ("PIX", 1), (" phb\r", 3), ("3", 3), ("5", 4)]
)
def test_gpudirect_needs_a_shared_switch_unless_told_otherwise(node, monkeypatch, level, reached):
    node.add_gpu(0, "0/port/up/a")
    for name, place in DISTANCES.items():
        node.add_adapter(name, *place)
    if level:
        monkeypatch.setenv("NCCL_NET_GDR_LEVEL", level)
    assert [*filter(node.is_direct, DISTANCES)] == [*DISTANCES][:reached]


def test_a_coherent_gpu_needs_no_switch_and_a_hidden_one_gets_no_gpudirect(node):
    node.add_gpu(0, "0/port")
    node.add_adapter("near", 0, "1/port")
    node.add_adapter("far", 1, "8/port")
    assert node.is_direct("near", coherent=True) and not node.is_direct("far", coherent=True)
    assert "is sys, which is beyond" in node.ask("direct", "0000:ff:00.0", 1, "near")


TOPOLOGY = """<?xml version="1.0"?>
<system version="1">
  <!-- <pci busid="0000:a0:00.0"/> was here -->
  <cpu numaid="0" affinity="00ff" arch="x86_64">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s">
      <pci busid="0000:A0:00.0" class="0x030200"><gpu dev="0"/></pci>
      <pci class="0x020700" busid="0000:c1:00.0"/>
    </pci>
  </cpu>
  <cpu numaid="1">
    <pci busid="ffff:ff:02.0">
      <pci busid="0000:c0:00.0" />
      <pci busid="0000:a1:00.0"/>
    </pci>
  </cpu>
</system>
"""


@pytest.mark.parametrize(
    "saved",
    [
        TOPOLOGY.encode(),
        TOPOLOGY.replace("\n", "\r\n").encode("utf-8-sig"),
        TOPOLOGY.encode("utf-16"),
        TOPOLOGY.replace('"', "'").replace("id=", "id = ").replace(" ", "\t").encode(),
    ],
    ids=["clean", "windows", "utf-16", "typed"],
)
def test_a_topology_file_tells_what_a_virtual_machine_hides(node, monkeypatch, saved):
    for name in "ab":
        node.add_adapter(name, -1, name)
        node.add_gpu(-1, f"gpu{name}")
    assert node.choices() == ["a", "b"] and not node.is_direct("a")
    (file := node.sysfs / "topology.xml").write_bytes(saved)
    monkeypatch.setenv("NCCL_TOPO_FILE", str(file))
    assert node.choices() == ["b", "a"]
    assert node.is_direct("b") and not node.is_direct("a")


@pytest.mark.parametrize(("text", "cause"), [(None, "cannot be read"), ("{}", "lists no PCI")])
def test_a_bad_topology_file_is_named(node, text, cause):
    node.add_adapter("a", 0, "0")
    file = node.sysfs / "topology.xml"
    if text:
        file.write_text(text)
    done = native_build.run(node.program, node.sysfs, "port", "host", 0, "a", MSCC_TOPO_FILE=file)
    assert done.stdout == "a" and f"{file}, which {cause}" in done.stderr


def test_roce_prefers_version_2_and_an_address_that_routes(node):
    table = [
        ("IB/RoCE v1", "::ffff:192.0.2.1"),
        ("RoCE v2", "fe80::1"),
        ("RoCE v2", "::ffff:169.254.0.1"),
        ("RoCE v2", "2001:db8::1"),
        ("RoCE v2", "::ffff:192.0.2.1"),
    ]
    for index, (version, _) in enumerate(table):
        node.write(f"class/infiniband/a/ports/1/gid_attrs/types/{index}", version)
        assert node.ask("gid", "a", 4, *(gid for _, gid in table[: index + 1])) == str(index)


@pytest.mark.parametrize(
    ("liked", "chosen"),
    {
        "6": "2",
        "10.2.0.0/15": "3",
        " 10.1.0.0 / 16\r": "1",
        "2001:db8::/32": "2",
        "192.0.2.0/24": "1",
        "10.2.0.0": "bad",
        "10.2.0.0/33": "bad",
        "10.2.0.0/8x": "bad",
    }.items(),
)
def test_roce_follows_a_range_and_a_family(node, liked, chosen):
    gids = ["::ffff:10.3.0.1", "::ffff:10.1.0.1", "2001:db8::1", "::ffff:10.3.0.1"]
    for index, version in enumerate(["IB/RoCE v1", *["RoCE v2"] * 3]):
        node.write(f"class/infiniband/a/ports/1/gid_attrs/types/{index}", version)
    assert node.ask("gid", "a", liked, *gids) == chosen
