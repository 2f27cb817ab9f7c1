"""Stands in, under their names, for the commands with which host preparation changes a machine.

One boot can start this a hundred times, so slow imports are left to the commands that need them.
"""

import json
import os
import sys

root = os.environ["PODLAUNCH_ROOT"]
name, words = os.path.basename(sys.argv[0]), sys.argv[1:]
with open(f"{root}/system.json") as file:
    system = json.load(file)
disks = {disk["name"]: disk for disk in system["disks"]}


def behind(device):
    return [disks[member] for member in system["raid"]] if device.startswith("/dev/md") else [disks[device]]


def lsblk():
    if "NAME,MODEL" in words:
        print(*(f"{disk['name']} {disk['model']}" for disk in disks.values()), sep="\n")
    elif "NAME,SIZE" in words:
        print(*(f"{disk['name']} {disk['gb'] << 30}" for disk in disks.values()), sep="\n")
    elif "NAME" in words:
        print(*[words[-1]] * (1 + disks[words[-1]].get("partitions", 0)), sep="\n")
    else:
        print("\n" + disks[words[-1]].get("mount", ""))


def blkid():
    if words[0] == "-L":
        return not any(disk.get("label") == words[1] for disk in disks.values())
    return not (disks[words[1]].get("label") or disks[words[1]].get("partitions"))


def mount():
    source, target = words[-2:]
    system["mounts"].append(target)
    if "tmpfs" not in words:
        for disk in [disk for disk in disks.values() if disk.get("label") == source] or behind(source):
            disk["mount"] = target


def mkfs():
    for disk in behind(words[-1]):
        disk["label"] = words[words.index("-L") + 1]


def mdadm():
    system["raid"] = [word for word in words if word in disks]


def sleep():
    """Time passes only here, and the image's own service mounts the disks after so many naps."""
    system["naps"] += 1
    if system["naps"] == system["image_mounts_after"]:
        for disk in system["disks"][1:]:
            disk["mount"] = f"{root}/opt/dlami/nvme"


def apt_get():
    system["apt_failures"] -= 1
    return system["apt_failures"] >= 0


def curl():
    path = words[-1].partition("/latest/")[2]
    if path == "api/token":
        return print("token", end="") if "PUT" in words else 22
    if "X-aws-ec2-metadata-token: token" not in words or system["tags"] is None:
        return 22
    tag = path.removeprefix("meta-data/tags/instance").lstrip("/")
    return print(system["tags"][tag] if tag else "\n".join(system["tags"]), end="")


def systemctl():
    """logind reads its settings when it starts, and again on SIGHUP."""
    if words[0] == "kill" and words[-1] == "systemd-logind" and any("HUP" in word for word in words):
        from pathlib import Path

        files = sorted(Path(root).glob("etc/systemd/logind.conf.d/*.conf"))
        system["logind"] = "".join(path.read_text() for path in files)
    return words[0] == "is-enabled" and system["image_mounts_after"] is None


def busctl():
    """The property is true while logind delays a shutdown: org.freedesktop.login1(5)."""
    manager = ["org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager"]
    if words != ["get-property", *manager, "PreparingForShutdown"]:
        return 1
    return print("b", json.dumps(system.get("is_shutting_down", False)))


def systemd_run():
    """Of the services, only the watchdog is really started, and only on a machine that is a running host."""
    if system.get("starts_watchdog") and "podlaunch-watchdog" in words:
        import subprocess

        with open(f"{root}/var/log/podlaunch-watchdog.log", "a") as log:
            command = [sys.executable, *words[words.index("/usr/bin/python3") + 1 :]]
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)


commands = {
    "lsblk": lsblk,
    "blkid": blkid,
    "mount": mount,
    "mountpoint": lambda: words[-1] not in system["mounts"],
    "mkfs.ext4": mkfs,
    "mdadm": mdadm,
    "sleep": sleep,
    "apt-get": apt_get,
    "curl": curl,
    "systemctl": systemctl,
    "systemd-run": systemd_run,
    "busctl": busctl,
    "shutdown": lambda: None,
    "getent": lambda: print(f"{words[1]}:x:0:0::{system['home']}:/bin/sh"),
    "nvidia-smi": lambda: print(*(f"GPU {index}: stand-in" for index in range(system["gpus"])), sep="\n"),
}
before = json.dumps(system)
code = int(commands[name]() or 0)
with open(f"{root}/calls", "a") as calls:
    print(name, *words, file=calls)
if json.dumps(system) != before:
    with open(f"{root}/system.new", "w") as file:
        json.dump(system, file)
    os.replace(f"{root}/system.new", f"{root}/system.json")
sys.exit(code)
