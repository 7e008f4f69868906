"""This node's network, as Linux describes it: the RDMA card nearest to a GPU, and what has carried bytes."""

import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

TCP, LOCAL = "TCP", "shared memory or NVLink"
_ROOT = Path("/")
_PORTS = "sys/class/infiniband/*/ports/*"
_COUNTER_BYTES = 4


def nearest_cards(pci_address: str, root: Path = _ROOT) -> list[str]:
    """Of the fastest active ports, those with the fewest PCIe hops to that device, as UCX names them."""
    gpu = (root / "sys/bus/pci/devices" / pci_address).resolve()
    scores = {}
    for port in sorted(root.glob(_PORTS)):
        with suppress(OSError, ValueError):
            if "ACTIVE" in (port / "state").read_text():
                card = (port.parents[1] / "device").resolve()
                gigabits = float((port / "rate").read_text().split()[0])
                shared = len(Path(os.path.commonpath([gpu, card])).parts)
                scores[_name(port)] = gigabits, shared, _numa_node(card) == _numa_node(gpu)
    return [name for name, score in scores.items() if score == max(scores.values())]


def received(root: Path = _ROOT) -> Counter[str]:
    """Bytes so far, over IP and by each RDMA port."""
    totals = Counter[str]()
    with suppress(OSError, ValueError):
        lines = (root / "proc/net/netstat").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("IpExt:"))
        totals[TCP] += int(values[names.index("InOctets")])
    with suppress(OSError):
        totals[TCP] += sum(
            map(int, re.findall(r"Ip6InOctets\s+(\d+)", (root / "proc/net/snmp6").read_text()))
        )
    for port in root.glob(_PORTS):
        with suppress(OSError, ValueError):
            totals[_name(port)] = _COUNTER_BYTES * int((port / "counters/port_rcv_data").read_text())
    return totals


def transport(arrived: Counter[str], size_bytes: int) -> str:
    """What carried a transfer, judged by what `arrived` meanwhile. UCX does not say."""
    if arrived[TCP] >= 0.9 * size_bytes:
        return TCP
    cards = sorted(name for name, count in arrived.items() if name != TCP and count > size_bytes / 20)
    is_rdma = sum(arrived[card] for card in cards) >= 0.9 * size_bytes
    return f"RDMA ({', '.join(cards)})" if is_rdma else LOCAL


def _name(port: Path) -> str:
    return f"{port.parents[1].name}:{port.name}"


def _numa_node(device: Path) -> str:
    return (device / "numa_node").read_text()
