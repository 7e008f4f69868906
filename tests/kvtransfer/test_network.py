"""On a made-up /sys and /proc."""

from collections import Counter

import pytest

from kvtransfer import network


def device(root, path, numa=0):
    (folder := root / "sys/devices" / path).mkdir(parents=True)
    (folder / "numa_node").write_text(f"{numa}\n")
    (listed := root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (listed / folder.name).symlink_to(folder)
    return folder


def card(root, name, path, numa=0, state="4: ACTIVE", rate="400 Gb/sec (4X NDR)", words=0):
    (port := root / "sys/class/infiniband" / name / "ports/1").joinpath("counters").mkdir(parents=True)
    (port.parents[1] / "device").symlink_to(device(root, path, numa))
    for file, text in {"state": state, "rate": rate, "counters/port_rcv_data": words}.items():
        (port / file).write_text(f"{text}\n")


def test_each_gpu_gets_the_nearest_fast_card_that_is_up(tmp_path):
    for path, numa in {"root0/switch0/gpu0": 0, "root0/switch1/gpu1": 0, "root2/gpu2": 1}.items():
        device(tmp_path, path, numa)
    card(tmp_path, "near0", "root0/switch0/a")
    card(tmp_path, "down", "root0/switch1/b", state="1: DOWN")
    card(tmp_path, "storage", "root0/switch1/c", rate="100 Gb/sec (2X HDR)")
    card(tmp_path, "far0", "root1/d", numa=1)
    card(tmp_path, "far1", "root3/e", numa=1)
    chosen = [network.nearest_cards(f"gpu{number}", tmp_path) for number in range(3)]
    assert chosen == [["near0:1"], ["near0:1"], ["far0:1", "far1:1"]]
    assert network.nearest_cards("gpu0", tmp_path / "no cards") == []


def test_the_counters_of_ip_and_of_each_card(tmp_path):
    card(tmp_path, "mlx5_0", "root0/a", words=25)
    (tmp_path / "proc/net").mkdir(parents=True)
    (tmp_path / "proc/net/netstat").write_text("TcpExt: A\nTcpExt: 1\nIpExt: B InOctets\nIpExt: 2 70\n")
    (tmp_path / "proc/net/snmp6").write_text("Ip6InOctets    \t7\nIp6OutOctets 9\n")
    assert network.received(tmp_path) == {"TCP": 77, "mlx5_0:1": 100}


@pytest.mark.parametrize(
    ("arrived", "name"),
    [
        ({"TCP": 1030, "a:1": 5000}, "TCP"),
        ({"TCP": 9, "a:1": 510, "b:1": 510, "c:1": 1}, "RDMA (a:1, b:1)"),
        ({"TCP": 9, "a:1": 60}, network.LOCAL),
    ],
)
def test_the_transport_is_what_carried_the_bytes(arrived, name):
    assert network.transport(Counter(arrived), 1000) == name
