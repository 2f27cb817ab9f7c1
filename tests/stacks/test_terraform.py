"""The AWS resources before the real Terraform provider, which pulumi-aws wraps, with moto behind it."""

import json
import subprocess
from pathlib import Path

import pytest

from support.clouds import permissions
from support.clouds.mocks import snake, terraform_name
from support.waiting import lacking, require

pytestmark = pytest.mark.heavy
_NOT_AWS = ("Ec2Hosts", "aws", "Pin", "Members", "KeptBucket")


def hcl(fields):
    lines = []
    for key, value in fields.items():
        name = {"routes": "route"}.get(key, snake(key))
        blocks = [value] if isinstance(value, dict) else value if isinstance(value, list) else []
        if key != "tags" and blocks and isinstance(blocks[0], dict):
            lines += [f"{name} {{\n{hcl(block)}\n}}" for block in blocks]
        else:
            lines.append(f"{name} = {json.dumps(value)}")
    return "\n".join(lines)


@pytest.fixture
def tofu(launch, cloud):
    program, folder = require("tofu"), launch.root / "terraform"
    plugins = Path(program).resolve().parents[1] / "plugins"
    provider = next(plugins.glob("*/hashicorp/aws/*/*"), None) or lacking("terraform-provider-aws")
    folder.mkdir()
    endpoints = dict.fromkeys(("ec2", "iam", "sts"), cloud.urls["aws"])
    settings = hcl({"region": "us-east-1", "skip_metadata_api_check": "true", "max_retries": 5, "endpoints": endpoints})
    source = f"{next(plugins.iterdir()).name}/hashicorp/aws"
    preamble = f'terraform {{\nrequired_providers {{\naws = {{ source = "{source}" }}\n}}\n}}\n'
    preamble += f'provider "aws" {{\n{settings}\n}}\n'
    # An override needs no `tofu init`, and spares every command the checksum of a provider of over a gigabyte.
    override = f'dev_overrides {{\n"{source}" = {json.dumps(str(provider))}\n}}'
    (folder / "cli.tfrc").write_text(f"provider_installation {{\n{override}\n}}\n")
    env = launch.env | {"CHECKPOINT_DISABLE": "1", "TF_CLI_CONFIG_FILE": str(folder / "cli.tfrc")}

    def run(made, *words):
        declared = [
            (terraform_name(kind), name, inputs) for kind, name, inputs in made.resources if kind not in _NOT_AWS
        ]
        blocks = [f'resource "{kind}" "{name}" {{\n{hcl(inputs)}\n}}\n' for kind, name, inputs in declared]
        (folder / "main.tf").write_text(preamble + "".join(blocks))
        done = subprocess.run([program, *words, "-no-color"], cwd=folder, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run


@pytest.mark.long
def test_the_provider_plans_several_hosts_and_would_notice_a_wrong_value(declare, cloud, tofu):
    code, said = tofu(declare("p4d-x2", type="p5.48xlarge", capacity="spot"), "plan")
    assert code == 0 and "Plan: 17 to add" in said, said
    reserved = {"instanceType": "p4d.24xlarge", "availabilityZone": "us-east-1b", "totalInstanceCount": 1}
    cloud.amazon.reservation = reserved | {"state": "active", "reservationType": "capacity-block"}
    made = declare("p4d", reservation="cr-123", efa=True)
    code, said = tofu(made, "plan")
    assert code == 0, said
    made["LaunchTemplate"]["metadataOptions"]["httpTokens"] = "needed"
    code, said = tofu(made, "validate")
    assert code == 1 and "needed" in said


def test_the_provider_applies_leaves_alone_and_destroys_a_host_with_the_documented_permissions(declare, cloud, tofu):
    made = declare("g6")
    cloud.amazon.actions.clear()
    code, said = tofu(made, "apply", "-auto-approve")
    assert code == 0, said
    assert len(cloud.amazon.running()) == 1
    code, said = tofu(made, "plan")
    assert code == 0 and "# aws_instance" not in said and "0 to destroy" in said, said
    code, said = tofu(made, "destroy", "-auto-approve")
    assert code == 0 and not cloud.amazon.running(), said
    kinds = {kind for kind, *_ in made.resources if kind not in _NOT_AWS}
    operations = ("create", "read", "delete")
    listed = {action for kind in kinds for each in operations for action in permissions.aws_actions(kind, each)}
    assert cloud.amazon.actions - listed <= {"sts:GetCallerIdentity"}
