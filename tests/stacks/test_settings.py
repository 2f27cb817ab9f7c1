"""The catalogue, stack files and the wording of the clouds' refusals."""

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES as MOTO_TYPES

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.providers.aws.ec2 import Ec2
from podlaunch.providers.failures import classify
from podlaunch.providers.google.tpu import Tpu
from podlaunch.spec import cloud_names, hardware, outputs
from podlaunch.spec.stack import read_config

TPU, EC2 = "kind: tpu\ntype: v4-32\n", "kind: ec2\ntype: g6.xlarge\n"


def config_of(folder, lines):
    keys = [line if line.startswith(("aws:", "gcp:")) else f"podlaunch:{line}" for line in lines.splitlines()]
    (folder / "Pulumi.mine.yaml").write_text("config:\n" + "".join(f"  {key}\n" for key in keys))
    return read_config(folder / "Pulumi.mine.yaml")


@pytest.mark.parametrize("row", hardware.INSTANCE_TYPES.values(), ids=lambda row: row.name)
def test_an_instance_type_agrees_with_motos_data(row):
    theirs = MOTO_TYPES[row.name]
    (gpu,), (disk,) = theirs["GpuInfo"]["Gpus"], theirs["InstanceStorageInfo"]["Disks"]
    assert (row.gpus, row.gpu, row.gpu_mib) == (gpu["Count"], gpu["Name"], gpu["MemoryInfo"]["SizeInMiB"])
    assert (row.ram_gib * 1024, row.vcpus) == (theirs["MemoryInfo"]["SizeInMiB"], theirs["VCpuInfo"]["DefaultVCpus"])
    assert (row.nvme_disks, row.nvme_gb) == (disk["Count"], disk["SizeInGB"])
    assert row.efa_cards == theirs["NetworkInfo"].get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)


@pytest.mark.parametrize(
    ("name", "api_name", "hosts", "chips", "devices", "runtime"),
    [
        ("v2-8", "v2-8", 1, 4, 8, "tpu-ubuntu2204-base"),
        ("v3-2048", "v3-2048", 256, 1024, 2048, "tpu-ubuntu2204-base"),
        ("v4-32", "v4-32", 4, 16, 16, "tpu-ubuntu2204-base"),
        ("v5e-1", "v5litepod-1", 1, 1, 1, "v2-alpha-tpuv5-lite"),
        ("v5litepod-8", "v5litepod-8", 1, 8, 8, "v2-alpha-tpuv5-lite"),
        ("v5e-16", "v5litepod-16", 4, 16, 16, "v2-alpha-tpuv5-lite"),
        ("v5p-384", "v5p-384", 48, 192, 192, "v2-alpha-tpuv5"),
        ("V6E-16", "v6e-16", 4, 16, 16, "v2-alpha-tpuv6e"),
    ],
)
def test_a_slices_shape(name, api_name, hosts, chips, devices, runtime):
    pod = hardware.find_slice(name)
    assert (pod.name, pod.hosts, pod.chips, pod.devices) == (api_name, hosts, chips, devices)
    assert pod.generation.runtime == runtime


def test_every_bundled_stack_is_listed_with_its_price_without_pulumi_or_a_cloud(here, monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = {stack.name: (len(stack.hosts), round(stack.price_per_hour, 2), stack.up) for stack in api.list_stacks()}
    assert found == {
        "local": (2, 0, False),
        "g4dn": (1, 0.53, False),
        "g6": (1, 0.81, False),
        "p5": (1, 55.04, False),
        "p4d": (1, 21.96, False),
        "p4d-x2": (2, 43.92, False),
        "tpu-v3-8": (1, 8, False),
        "tpu-v4-8": (1, 12.88, False),
        "tpu-v4-32": (4, 51.52, False),
        "tpu-v5e-16": (4, 19.2, False),
        "tpu-v6e-16": (4, 47.52, False),
    }
    with pytest.raises(api.RefusedError, match=r"stack p4d is down\. Bring it up"):
        api.ssh_all("true", "p4d")
    with pytest.raises(api.PulumiMissingError):
        monkeypatch.setenv("HOME", str(here))
        api.up("p4d")


def test_a_grant_pins_zone_and_capacity_and_says_what_still_bills(tmp_path):
    config = config_of(tmp_path, "kind: tpu\ntype: v6e-16\ngrant: trc")
    assert (config.candidate_zones, config.chosen_capacity, config.is_queued) == (["us-east1-d"], "spot", True)
    terms = Tpu().offer(config)
    assert terms.price_per_hour == 0 and "spot v6e in us-east1-d" in terms.price_notes[0]
    assert "still billed" in terms.price_notes[1]
    assert config_of(tmp_path, TPU + "grant: trc").chosen_capacity == "on-demand"


def test_a_price_can_be_overridden_and_an_unknown_one_is_not_zero(tmp_path):
    assert Ec2().offer(config_of(tmp_path, EC2 + "price_per_hour: 0.3")).price_per_hour == 0.3
    assert Ec2().offer(config_of(tmp_path, "kind: ec2\ntype: p5e.48xlarge")).price_per_hour is None


def test_values_as_pulumi_config_set_writes_them(tmp_path):
    config = config_of(
        tmp_path, EC2 + 'hosts: "3"\nefa: "false"\nssh_ranges: 10.0.0.0/8, 1.2.3.4\ntags: {cc: 007}\nzones:'
    )
    assert (config.hosts, config.efa, config.ssh_ranges) == (3, False, ["10.0.0.0/8", "1.2.3.4/32"])
    assert config.tags == {"cc": "007"}


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("kind: tpu\ntype: v4-33", "yaml:3: .*there is no v4-33. Choose from: v4-8, v4-16, v4-32, v4-64"),
        ("kind: tpu\ntype: v3-16", "Choose from: v3-8, v3-32"),
        ("kind: tpu\ntype: tpu7x-8", "Write one of v2, v3, v4, v5e, v5p, v6e"),
        ("kind: tpu", "podlaunch:type: this key is required"),
        ("type: v4-8", "podlaunch:kind is required"),
        ("kind: ec2\ntype: p3.16xlarge", "NVMe scratch disks. Choose from: g4dn.xlarge, .* p4d.24xlarge"),
        ("kind: ec2\ntype: p4d", "Choose from: p4d.24xlarge.$"),
        (EC2 + "efa: true", "yaml:4: .*g6.xlarge has no EFA.*g6.8xlarge"),
        (EC2 + "capacity: preemptible", "Choose from: on-demand, spot"),
        (EC2 + "region: us-east-1", "Did you mean 'aws:region'"),
        (EC2 + "aws:region: us-east-1\nzones: [eu-west-1a]", "eu-west-1a is not in us-east-1"),
        (EC2 + "aws:accessKey: made-up", "credentials from your environment"),
        (EC2 + "public_address: false", "subnet with NAT"),
        (EC2 + "ssh_ranges: [10.0.0.1/8]", "host bits set"),
        (EC2 + "public_keys: ['-----BEGIN OPENSSH PRIVATE KEY----- abc']", r"\]: not a public key. Paste"),
        (EC2 + "bucket: s3://mine/runs", "without a path"),
        (EC2 + "bucket: {secure: abc}", "without --secret"),
        (EC2 + "jump: a\nproxy_command: b", "cannot go with `jump`"),
        (TPU + "gcp:zone: us-central2-b", "Did you mean 'podlaunch:zones'"),
        (TPU + "hosts: 2", "podlaunch:hosts: unknown key"),
        (TPU + "grant: trc\nzones: [us-east1-d, us-east5-a]", "holds in one zone"),
        (TPU + "queued: true\ncapacity: preemptible", "cannot be preemptible"),
        (TPU + "scratch_disk_gb: 500", "Use `scratch_memory_gb`, up to 300"),
        (TPU + "scratch_memory_gb: 390", "has 400 GB"),
        (TPU + "tags: {Team: ML}", "lower-case"),
    ],
)
def test_a_bad_stack_is_refused_with_the_valid_choices(tmp_path, lines, expected):
    with pytest.raises(InputError, match=expected):
        config_of(tmp_path, lines)


@pytest.mark.parametrize(
    ("said", "cause", "advice"),
    [
        ("api error InsufficientInstanceCapacity: We currently do not have sufficient p4d", "capacity", "--retry"),
        (
            "Unsupported: Your requested instance type is not supported in your requested Availability Zone",
            "capacity",
            "",
        ),
        ('Error code 8, message: There is no more capacity in the zone "us-central2-b"', "capacity", ""),
        ("Error waiting to create Vm: Error code 13, message: an internal error has occurred", "capacity", ""),
        (
            "Error 429: Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded. RESOURCE_EXHAUSTED",
            "quota",
            "zone",
        ),
        (
            "VcpuLimitExceeded: You have requested more vCPU capacity than your current vCPU limit of 0",
            "quota",
            "vCPUs",
        ),
        ("AddressLimitExceeded: The maximum number of addresses has been reached", "quota", "Elastic IP"),
        ("UnauthorizedOperation: You are not authorized to perform: ec2:RunInstances", "permission", "administrator"),
        ("AccessDenied: User is not authorized to perform: iam:CreateRole", "permission", "instance_profile"),
        ("Error 403: Cloud TPU API has not been used in project 1 before", "permission", "gcloud services enable"),
        ("Constraint constraints/compute.requireOsLogin violated", "permission", "os_login"),
        ("api error ExpiredToken: The security token included in the request is expired", "credentials", "aws sso"),
        ('oauth2: "invalid_grant" "reauth related error (invalid_rapt)"', "credentials", "gcloud auth"),
        ("Error 403: Permission denied on 'locations/us-central2-b' (or it may not exist).", "zone", "tpu-v6e-16"),
        ("403 Permission denied on 'locations/us-east5-b' (or it may not exist).", "zone", "podlaunch:zones"),
        ("403 Read access to project 'my-project' was denied", "zone", "podlaunch:zones"),
        ("api error AuthFailure.ServiceLinkedRoleCreationNotPermitted: The provided", "permission", "linked-role"),
        ("StatusCode: 503, api error RequestLimitExceeded: Request limit exceeded.", "busy", "passes"),
        ("StateReason: Server.InternalError: Internal error on launch", "busy", ""),
        ("An error occurred (Unavailable) when calling the DescribeInstances operation", "busy", ""),
        ("StatusCode: 500, api error InsufficientInstanceCapacity: We currently", "capacity", ""),
        ("Error 429: Quota exceeded for quota metric 'Requests' and limit 'Requests per minute'", "busy", ""),
        ("Error 429: Quota limit 'TPUV4sPodPerProjectPerZoneForTPUAPI' has been exceeded.", "quota", "tpu-v6e-16"),
        ("InvalidParameterValue: something new", "other", ""),
    ],
)
def test_refusals_are_told_apart(said, cause, advice):
    assert classify(said).cause == cause and advice in classify(said).advice


def test_a_buckets_name_never_changes():
    assert cloud_names.bucket("123456789012", "project", "p4d") == "podlaunch-p4d-36135ba1a185"
    assert cloud_names.bucket("other", "project", "Google_Stack").startswith("podlaunch-ggle-stack-")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"format": 2}, "Upgrade"),
        ({"hosts": []}, "cluster.hosts: List should have at least 1"),
        ({"hosts": [{"instance_id": "a", "address": "b; reboot", "user": "c"}]}, "cluster.hosts.0.address"),
        ({"scratch": "relative"}, "not an absolute path"),
        ({"ciphertext": "x"}, "is a secret"),
    ],
)
def test_a_bad_cluster_output_names_its_key(change, expected):
    good = {"format": 1, "scratch": "/s", "hosts": [{"instance_id": "a", "address": "b", "user": "c"}], "later": 1}
    assert outputs.parse(good, "s").hosts[0].port == 22
    with pytest.raises(InputError, match=expected):
        outputs.parse(good | change, "s")
