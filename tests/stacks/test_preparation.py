"""The scripts that prepare a host, run against stand-ins for the commands that would change this machine."""

import subprocess
from pathlib import Path

import pytest

from podlaunch.providers.google.cloud import GOOGLE
from podlaunch.spec.stackconfig import Ec2Config
from podlaunch_stacks import boot_script, ec2_boot
from support.clouds.machine import Machine
from support.waiting import require

pytestmark = pytest.mark.slow
STACKS = Path(__file__).parents[2] / "stacks"
KEY, LONG_KEY = "ssh-ed25519 AAAAfirst", "ssh-rsa " + "AbC+/9" * 120


def boot_ec2(machine, **settings):
    return machine.boot_with_user_data(ec2_boot.user_data(Ec2Config(**{"type": "p4d.24xlarge"} | settings), KEY))


def tpu_script(disk=0, memory=0):
    return boot_script.assemble(
        "tpu", GOOGLE, {}, LOGIN_USER="u", CHIPS=4, MOUNT="/mnt/scratch", DISK_GB=disk, MEMORY_GB=memory
    )


def test_the_scripts_pass_shellcheck_alone_and_assembled(tmp_path):
    machine = Machine(tmp_path, nvme=8, gpus=8)
    boot_ec2(machine)
    (tmp_path / "tpu.sh").write_text(tpu_script())
    files = [*STACKS.glob("podlaunch_stacks/scripts/*.sh"), STACKS / "runtime/bin/python"]
    subprocess.run([require("shellcheck"), *files], check=True)
    subprocess.run(["shellcheck", "--severity=warning", tmp_path / "boot.sh", tmp_path / "tpu.sh"], check=True)


def test_the_images_own_mount_is_waited_for_and_never_formatted(tmp_path):
    machine = Machine(tmp_path, nvme=8, gpus=8, image_mounts_after=3)
    machine.set(apt_failures=3)
    status = boot_ec2(machine)
    assert (status.returncode, status.stderr) == (0, "")
    assert Path(status.stdout.strip()).parent == tmp_path / "opt/dlami/nvme/scratch"
    assert not machine.calls("mkfs.ext4") and not machine.calls("mdadm")
    assert machine.calls("apt-get")[-1].endswith("libaio-dev")
    assert "Lock::Timeout" in (tmp_path / "etc/apt/apt.conf.d/90podlaunch").read_text()


def test_an_image_whose_mount_never_comes_fails_and_does_not_use_the_root_disk(tmp_path):
    machine = Machine(tmp_path, nvme=1, gpus=1, image_mounts_after=0)
    status = boot_ec2(machine, type="g6.xlarge")
    assert status.returncode == 1 and "did not mount the NVMe disks" in status.stdout
    assert not machine.calls("mkfs.ext4")


@pytest.mark.parametrize(
    ("kind", "disks", "device"), [("p4d.24xlarge", 8, "/dev/md/podlaunch"), ("g6.xlarge", 1, "/dev/nvme0")]
)
def test_a_plain_image_gets_its_disks_striped_once(tmp_path, kind, disks, device):
    machine = Machine(tmp_path, nvme=disks, gpus=disks)
    for _ in range(2):
        assert Path(boot_ec2(machine, type=kind).stdout.strip()).parent == tmp_path / "mnt/nvme/scratch"
        machine.reboot()
    assert [call.split()[-1] for call in machine.calls("mkfs.ext4")] == [device]
    assert machine.system["raid"] == [f"/dev/nvme{n}" for n in range(disks) if disks > 1]


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ({"nvme": 7}, "only 7 of the instance's 8 NVMe disks"),
        ({"gpus": 7}, "does not show 8 GPUs"),
        ({"efa": 3}, "fewer than 4 EFA devices"),
    ],
)
def test_missing_hardware_is_named(tmp_path, hardware, expected):
    status = boot_ec2(Machine(tmp_path, **{"nvme": 8, "gpus": 8, "efa": 4} | hardware), hosts=2)
    assert status.returncode == 1 and expected in status.stdout


def test_a_disk_with_data_is_not_formatted_and_a_missing_libaio_is_a_warning(tmp_path):
    machine = Machine(tmp_path, nvme=1, gpus=1)
    boot, disk = machine.system["disks"]
    machine.set(disks=[boot, disk | {"label": "theirs"}])
    assert "/dev/nvme0 holds data" in boot_ec2(machine, type="g6.xlarge").stdout and not machine.calls("mkfs.ext4")
    machine.set(disks=[boot, disk], apt_failures=10**6)
    status = boot_ec2(machine, type="g6.xlarge")
    assert status.returncode == 0 and "libaio could not be installed" in status.stderr


def test_keys_follow_the_tags_and_other_lines_stay(tmp_path):
    machine = Machine(tmp_path, nvme=1, gpus=1)
    (machine.home / ".ssh").mkdir(parents=True)
    (machine.home / ".ssh/authorized_keys").write_text("ssh-ed25519 AAAApair from-ec2\n")
    boot_ec2(machine, type="g6.xlarge")
    assert machine.authorized() == ["ssh-ed25519 AAAApair", KEY]
    for keys in ([KEY, LONG_KEY], [LONG_KEY]):
        tags = ec2_boot.key_tags(keys)
        assert max(map(len, tags.values())) <= 256
        machine.set(tags=tags | {"Name": "x", "podlaunch-key-odd-0": 'command="x":AAAA'})
        machine.tick()
        assert sorted(machine.authorized()) == sorted(["ssh-ed25519 AAAApair", *keys])
    machine.set(tags=None)
    machine.tick()
    assert LONG_KEY in machine.authorized()


def test_a_tpu_gets_huge_pages_and_scratch_space_in_memory(tmp_path):
    machine = Machine(tmp_path, chips=4)
    status = machine.boot(tpu_script(memory=200))
    assert (status.returncode, status.stderr) == (0, "")
    assert (tmp_path / "sys/kernel/mm/transparent_hugepage/enabled").read_text() == "always\n"
    assert machine.calls("mount") == [f"mount -t tmpfs -o size=200g podlaunch {tmp_path}/mnt/scratch"]
    assert (tmp_path / "tmp/tpu_logs").stat().st_mode & 0o7777 == 0o1777


def test_a_tpu_delays_its_shutdown_and_is_not_ready_meanwhile(tmp_path):
    machine = Machine(tmp_path / "with a space", chips=4)
    assert machine.boot(tpu_script()).returncode == 0
    assert machine.press_power_button() == 30
    assert (machine.status().returncode, machine.status().stdout) == (75, "shutting down\n")
    machine.reboot()
    assert machine.boot(tpu_script()).returncode == 0


def test_a_tpus_disk_is_formatted_once_and_never_the_boot_disk_of_the_same_size(tmp_path):
    machine = Machine(tmp_path / "with", chips=2, data_gb=100)
    for _ in range(2):
        assert "fewer than 4 TPU devices" in machine.boot(tpu_script(disk=100)).stderr
        machine.reboot()
    assert [call.split()[-1] for call in machine.calls("mkfs.ext4")] == ["/dev/data"]
    assert "is not attached" in Machine(tmp_path / "without", chips=4).boot(tpu_script(disk=100)).stdout
