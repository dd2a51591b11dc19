"""RDMA ports and the locked-memory limit, against an invented sysfs."""

import resource

import pytest
from support import write

from zdoctor import environment
from zdoctor.environment import infiniband
from zdoctor.environment.infiniband import Port

ACTIVE = {
    "state": "4: ACTIVE",
    "link_layer": "InfiniBand",
    "rate": "400 Gb/sec (4X NDR)",
    "counters/port_rcv_packets": "912",
}
FAILED = {**ACTIVE, "state": "1: DOWN", "rate": "2.5 Gb/sec (1X SDR)"}
UNUSED = {**FAILED, "counters/port_rcv_packets": "0"}
ROCE = {**ACTIVE, "link_layer": "Ethernet"}
ETHERNET_DOWN = {**FAILED, "link_layer": "Ethernet"}


@pytest.fixture
def warnings(tmp_path, monkeypatch):
    """Return a function that installs the adapters mlx5_0, mlx5_1... and lists the warnings."""
    for name in ("_SYSFS", "_DEVICE_FILES", "_PROCESS"):
        monkeypatch.setattr(infiniband, name, tmp_path / name)
    for name in ("NCCL_IB_HCA", "NCCL_IB_DISABLE"):
        monkeypatch.delenv(name, raising=False)

    def install(*adapters, memlock=(-1, -1), has_device_files=True):
        for n, files in enumerate(adapters):
            write(tmp_path / f"_SYSFS/mlx5_{n}/ports/1", {k: f"{v}\n" for k, v in files.items()})
        if has_device_files:
            write(tmp_path, {"_DEVICE_FILES/uverbs0": ""})
        monkeypatch.setattr(resource, "getrlimit", lambda _: memlock)
        found = [fact for fact in infiniband.facts() if fact.severity]
        assert all(fact.severity == "warning" for fact in found)
        return [fact.text for fact in found]

    return install


def test_a_host_without_ports_has_no_facts(warnings):
    warnings(memlock=(65536, 65536))
    assert infiniband.ports() == [*infiniband.facts()] == []


def test_ports(warnings, tmp_path):
    warnings(*[ACTIVE] * 8, ROCE, UNUSED, {"state": "1: DOWN"})
    assert infiniband.ports()[7:] == [
        Port("mlx5_7", 1, True, "InfiniBand", 400),
        Port("mlx5_8", 1, True, "Ethernet", 400),
        Port("mlx5_9", 1, False, "InfiniBand", 2.5),
        Port("mlx5_10", 1, False, "Unknown", 0),
    ]
    assert [f.text for f in environment.inspect(tmp_path).facts if f.topic == "InfiniBand"] == [
        "9 of 11 ports active, 8 x 400 Gb/s InfiniBand, 1 x 400 Gb/s Ethernet, "
        "not active: mlx5_9:1 mlx5_10:1"
    ]
    assert "InfiniBand" not in {fact.topic for fact in environment.inspect(tmp_path, 0).facts}


@pytest.mark.parametrize(
    ("adapters", "setting", "expected"),
    [
        ([ACTIVE, UNUSED, ETHERNET_DOWN], "", None),
        ([ETHERNET_DOWN], "", None),
        ([ROCE, UNUSED], "", None),
        ([ACTIVE, UNUSED], "mlx5", None),
        ([ACTIVE, FAILED], "^mlx5_1", None),
        ([ACTIVE, FAILED], "=mlx5_0:1", None),
        ([ACTIVE, FAILED], "", "port mlx5_1:1 has carried traffic, but is now down"),
        ([ACTIVE, FAILED], "^=mlx5", "port mlx5_1:1 has carried traffic"),
        ([ACTIVE, {**UNUSED, "state": "2: INIT"}], "", "port mlx5_1:1 has a link, but no subnet"),
        ([ROCE, ETHERNET_DOWN], "mlx5_0,mlx5_1", "port mlx5_1:1 is named in NCCL_IB_HCA"),
        ([UNUSED], "", "no InfiniBand port is active"),
        ([ACTIVE], "mlx4", "no InfiniBand port that NCCL_IB_HCA=mlx4 allows is active"),
        ([ACTIVE], "mlx5_0:2", "no InfiniBand port that"),
    ],
)
def test_port_states(warnings, monkeypatch, adapters, setting, expected):
    monkeypatch.setenv("NCCL_IB_HCA", setting)
    found = warnings(*adapters)
    assert [each[: len(expected or "")] for each in found] == [expected] * bool(expected)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert warnings(*adapters, memlock=(0, 0)) == []


def test_a_container_without_the_device_files(warnings):
    assert warnings(ROCE, has_device_files=False, memlock=(0, 0)) == []
    [warning] = warnings(ACTIVE, has_device_files=False, memlock=(0, 0))
    assert "--device /dev/infiniband" in warning


def test_memlock(warnings):
    assert warnings(ACTIVE) == warnings(ACTIVE, memlock=(64 << 30, 64 << 30)) == []
    [warning] = warnings(ACTIVE, memlock=(64 << 10, -1))
    assert "only 64 KiB" in warning and "ulimit -l unlimited" in warning
    [warning] = warnings(ROCE, memlock=(8 << 20, 8 << 20))
    assert "only 8 MiB" in warning and "--ulimit memlock=-1" in warning


@pytest.mark.parametrize(
    ("capabilities", "users", "count"),
    [("4000", "0 0 4294967295", 0), ("a80425fb", "0 0 4294967295", 1), ("4000", "0 1000 1", 1)],
)
def test_cap_ipc_lock_lifts_the_limit(warnings, tmp_path, capabilities, users, count):
    write(tmp_path / "_PROCESS", {"status": f"CapEff:\t{capabilities:0>16}\n", "uid_map": users})
    assert len(warnings(ACTIVE, memlock=(65536, 65536))) == count


def test_an_adapter_that_runs_its_own_subnet_manager_need_not_be_a_network(warnings, tmp_path):
    addresses = [("0x1", "0x1"), ("0x2", "0x1"), ("0x9", "0x1")]
    warnings(*({**ACTIVE, "lid": lid, "sm_lid": manager} for lid, manager in addresses))
    for n, function in enumerate(["0000:05:00.0", "0000:05:00.1", "0000:9a:00.0"]):
        (tmp_path / f"_SYSFS/mlx5_{n}/device").symlink_to(tmp_path / function)
    assert [port.device for port in infiniband.ports_to_other_hosts()] == ["mlx5_2"]
