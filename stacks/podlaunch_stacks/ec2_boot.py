"""What an EC2 host is told as it boots, and how keys reach it afterwards."""

import base64
import gzip
import hashlib
import json
import re

from podlaunch.providers.aws.cloud import AWS
from podlaunch.spec.stackconfig import Ec2Config
from podlaunch_stacks import boot_script

IMAGE_MOUNT = "/opt/dlami/nvme"
_OWN_MOUNT = "/mnt/nvme"
_PREPARE = "/usr/local/sbin/podlaunch-prepare"
_LONGEST_TAG = 255


def tags_reach_hosts(config: Ec2Config) -> bool:
    """EC2 shows a host its tags only if all their names are plain."""
    return all(re.fullmatch(r"(?!\.\.?$|_index$)[A-Za-z0-9+=.,_:@-]+", name) for name in config.tags)


def key_tags(public_keys: list[str]) -> dict[str, str]:
    """Tags change on a running host, unlike its user data. scripts/keys.sh reads these."""
    tags = {}
    for key in public_keys:
        digest, text = hashlib.sha256(key.encode()).hexdigest()[:8], key.replace(" ", ":")
        for part, start in enumerate(range(0, len(text), _LONGEST_TAG)):
            tags[f"podlaunch-key-{digest}-{part}"] = text[start : start + _LONGEST_TAG]
    return tags


def user_data_basis(config: Ec2Config) -> str:
    """The settings that a host's user data has to follow."""
    return f"{config.type} {config.efa_cards} {config.user} {tags_reach_hosts(config)}"


def user_data(config: Ec2Config, own_key: str) -> str:
    row = config.instance_type
    script = boot_script.assemble(
        "ec2",
        AWS,
        {"idle_minutes": config.idle_minutes},
        LOGIN_USER=config.user,
        FIRST_KEYS="\n".join([own_key, *([] if tags_reach_hosts(config) else config.public_keys)]),
        KEYS_SCRIPT=boot_script.script("keys"),
        GPUS=row.gpus,
        NVME_DISKS=row.nvme_disks,
        EFA_CARDS=config.efa_cards,
        IMAGE_MOUNT=IMAGE_MOUNT,
        OWN_MOUNT=_OWN_MOUNT,
    )
    # Apart from cloud-init, for which the image's own disk service may be waiting.
    at_boot = f"#!/bin/sh\nexec systemd-run --no-block --unit podlaunch-prepare {_PREPARE}\n"
    contents = {_PREPARE: script, "/var/lib/cloud/scripts/per-boot/podlaunch": at_boot}
    settings = {
        "write_files": [
            {"path": path, "permissions": "0755", "encoding": "gz+b64", "content": _packed(text)}
            for path, text in contents.items()
        ],
        "mounts": [["ephemeral0", None]],  # or cloud-init would take one of the disks for /mnt
    }
    return base64.b64encode(f"#cloud-config\n{json.dumps(settings)}\n".encode()).decode()


def _packed(text: str) -> str:
    """User data takes 16 kB."""
    return base64.b64encode(gzip.compress(text.encode(), mtime=0)).decode()
