"""What is found out about a host: its chips, its scratch disk and its private address."""

from pathlib import Path

from podlaunch.provision import adopted
from podlaunch.spec.hostfile import Destination, HostLine
from podlaunch_payload.helper import devices, facts


def test_tpu_chips_are_counted_by_their_pci_ids(tmp_path):
    for slot, (vendor, device) in enumerate([("0x1ae0", "0x005e"), ("0x1ae0", "0x005e"), ("0x1ae0", "0x0042")]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text(vendor + "\n")
        (tmp_path / f"{slot}/device").write_text(device + "\n")
    assert devices.tpu_chips(tmp_path) == ["TPU v4"] * 2


def test_scratch_is_the_roomiest_local_disk_and_never_a_network_or_memory_one(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "SYSTEM_MOUNTS", ())
    home = Path("/dev")  # a file system other than the temporary folder's, on any machine
    for kind, expected in (("ext4", [home, tmp_path]), ("nfs4", [home]), ("tmpfs", [home])):
        assert list(facts.writable_disks(f"x {tmp_path} {kind} rw", home)) == list(map(str, expected))
    found = {"home": "/home/u", "disks": {"/home/u": 10, "/opt/dlami/nvme": 7000}}
    assert adopted.choose_scratch(found) == "/opt/dlami/nvme/podlaunch-u"
    assert adopted.choose_scratch(found | {"disks": {"/home/u": 10}}) == "/home/u/.podlaunch/scratch"


def test_a_host_behind_a_tunnel_is_not_given_a_loopback_address():
    line = HostLine("h:1", "h", Destination("h"), None, None)
    tunnelled = {"ssh_address": "127.0.0.1", "route_address": "192.0.2.5"}
    assert adopted.private_address(line, tunnelled, share_loopback=False) == "192.0.2.5"
    assert adopted.private_address(line, tunnelled, share_loopback=True) == "127.0.0.1"
    assert adopted.private_address(line, tunnelled | {"ssh_address": "192.0.2.9"}, False) == "192.0.2.9"
