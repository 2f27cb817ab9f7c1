"""AWS, through boto3: a stack's instances and its bucket."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import boto3
import botocore.config
from botocore.exceptions import BotoCoreError, ClientError

from podlaunch.errors import InputError, RefusedError
from podlaunch.providers.base import BucketUsage, Machine, State
from podlaunch.providers.failures import CloudError, explained
from podlaunch.spec.cloud_names import ID_LABEL
from podlaunch.spec.outputs import Provider

_PATIENCE = botocore.config.Config(connect_timeout=10, read_timeout=60, retries={"mode": "standard", "max_attempts": 3})
_STATES: dict[str, State] = {"pending": "starting", "running": "running", "stopping": "stopped", "stopped": "stopped"}


@contextlib.contextmanager
def client(provider: Provider, service: str, doing: str) -> Iterator[Any]:
    try:
        session = boto3.Session(profile_name=provider.profile or None, region_name=provider.region or None)
        yield session.client(service, config=_PATIENCE)
    except (BotoCoreError, ClientError) as error:
        raise explained(f"AWS could not {doing}", str(error)) from error


def log_in(region: str | None, profile: str | None) -> Provider:
    """The account that these credentials belong to, and the region to use."""
    asked = Provider(kind="ec2", region=region or "", profile=profile or "")
    with client(asked, "sts", "say who you are") as sts:
        region = region or boto3.Session(profile_name=profile or None).region_name
        if not region:
            raise InputError("no AWS region is set. Add `aws:region: us-east-1`, or another, to the stack file.")
        return asked.model_copy(update={"region": region, "account": sts.get_caller_identity()["Account"]})


def machine_ids(_: Provider, instance_ids: Sequence[str]) -> Sequence[str]:
    return instance_ids


def machines(provider: Provider, instance_ids: Sequence[str]) -> list[Machine]:
    # In another account nothing would be found, and that would pass for gone.
    if provider.account and (current := log_in(provider.region, provider.profile).account) != provider.account:
        raise RefusedError(f"this stack was made in AWS account {provider.account}, not {current}. Switch AWS_PROFILE.")
    searches = {f"tag:{ID_LABEL}": [provider.name] * bool(provider.name), "instance-id": list(instance_ids)}
    states: dict[str, str] = {}
    with client(provider, "ec2", "list the instances") as ec2:
        for name, values in searches.items():
            if values:
                pages = ec2.get_paginator("describe_instances").paginate(Filters=[{"Name": name, "Values": values}])
                states |= dict(pages.search("Reservations[].Instances[].[InstanceId, State.Name]"))
    return [Machine(name, _STATES.get(said, "dead"), said) for name, said in states.items() if said != "terminated"]


def remove(provider: Provider, doomed: Sequence[Machine]) -> None:
    """One request for each, since EC2 refuses a whole request for one instance that it may not terminate."""
    ending, failures = [], []
    for machine in doomed:
        try:
            with client(provider, "ec2", f"terminate {machine.id}") as ec2:
                ec2.terminate_instances(InstanceIds=[machine.id])
            ending.append(machine.id)
        except CloudError as error:
            failures.append(error)
    if ending:
        with client(provider, "ec2", f"finish terminating {', '.join(ending)}") as ec2:
            patience = {"Delay": 10, "MaxAttempts": 180}
            ec2.get_waiter("instance_terminated").wait(InstanceIds=ending, WaiterConfig=patience)
    if failures:
        raise failures[0]


def host_keys(provider: Provider, instance_ids: Sequence[str]) -> list[list[str]]:
    """cloud-init prints them on the console."""
    with client(provider, "ec2", "show the consoles") as ec2:
        consoles = [ec2.get_console_output(InstanceId=name, Latest=True).get("Output", "") for name in instance_ids]
    blocks = [re.findall(r"(?s)BEGIN SSH HOST KEY KEYS(.*?)END SSH HOST KEY KEYS", console) for console in consoles]
    return [re.findall(r"(?:ssh|ecdsa)-\S+ AAAA\S+", found[-1]) if found else [] for found in blocks]


def shutdown_behaviors(provider: Provider, instance_ids: Sequence[str]) -> dict[str, str]:
    """Ask what each instance does when it shuts itself down: `terminate` or `stop`."""
    behaviors = {}
    with client(provider, "ec2", "say what the instances do at a shutdown") as ec2:
        for name in instance_ids:
            answer = ec2.describe_instance_attribute(InstanceId=name, Attribute="instanceInitiatedShutdownBehavior")
            behaviors[name] = answer["InstanceInitiatedShutdownBehavior"]["Value"]
    return behaviors


def reservation_end(provider: Provider, reservation_id: str) -> float | None:
    """Return the end of a Capacity Block as a Unix time. None for other reservations, whose instances outlive them."""
    with client(provider, "ec2", f"describe {reservation_id}") as ec2:
        found = ec2.describe_capacity_reservations(CapacityReservationIds=[reservation_id])["CapacityReservations"][0]
    if found.get("ReservationType") != "capacity-block" or "EndDate" not in found:
        return None
    return float(found["EndDate"].timestamp())


def ensure_bucket(provider: Provider, bucket: str, labels: dict[str, str]) -> None:
    """Every step is repeated for a bucket that exists, since the first try may have been cut short."""
    owned = {"Bucket": bucket, "ExpectedBucketOwner": provider.account}
    with client(provider, "s3", f"make the bucket {bucket}") as s3:
        if not _exists(s3, owned):
            place = {"CreateBucketConfiguration": {"LocationConstraint": provider.region}}
            s3.create_bucket(Bucket=bucket, **({} if provider.region == "us-east-1" else place))
        if not _has_lifecycle(s3, owned):
            # The parts of a cut upload bill, and no listing shows them.
            tidy = {"Status": "Enabled", "Filter": {}, "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 2}}
            s3.put_bucket_lifecycle_configuration(**owned, LifecycleConfiguration={"Rules": [tidy]})
        blocks = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
        s3.put_public_access_block(**owned, PublicAccessBlockConfiguration=dict.fromkeys(blocks, True))
        s3.put_bucket_tagging(**owned, Tagging={"TagSet": [{"Key": key, "Value": labels[key]} for key in labels]})


def _has_lifecycle(s3: Any, owned: dict[str, str]) -> bool:
    try:
        s3.get_bucket_lifecycle_configuration(**owned)
    except s3.exceptions.ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchLifecycleConfiguration":
            raise
        return False
    return True


def bucket_region(provider: Provider, bucket: str) -> str | None:
    with client(provider, "s3", f"find the bucket {bucket}") as s3:
        try:
            answer = s3.head_bucket(Bucket=bucket)
        except ClientError as error:
            answer = error.response  # one who may use only a folder of it is refused, and still told the region
            if answer["Error"]["Code"] in ("404", "NoSuchBucket"):
                return None
            if "x-amz-bucket-region" not in answer["ResponseMetadata"]["HTTPHeaders"]:
                raise
        return str(answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or s3.meta.region_name or "")


def holdings(provider: Provider, bucket: str) -> BucketUsage | None:
    with client(provider, "s3", f"list the bucket {bucket}") as s3:
        if not _exists(s3, {"Bucket": bucket}):
            return None
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        sizes = [entry["Size"] for page in pages for entry in page.get("Contents", [])]
    return BucketUsage(len(sizes), sum(sizes))


def delete_bucket(provider: Provider, bucket: str) -> None:
    with client(provider, "s3", f"delete the bucket {bucket}") as s3:
        for page in s3.get_paginator("list_object_versions").paginate(Bucket=bucket):
            entries = [*page.get("Versions", []), *page.get("DeleteMarkers", [])]
            batch = [{"Key": entry["Key"], "VersionId": entry["VersionId"]} for entry in entries]
            for failure in (
                s3.delete_objects(Bucket=bucket, Delete={"Objects": batch}).get("Errors", []) if batch else ()
            ):
                raise CloudError(f"s3://{bucket}/{failure['Key']} could not be deleted: {failure['Message']}", "other")
        s3.delete_bucket(Bucket=bucket)


def _exists(s3: Any, bucket: dict[str, str]) -> bool:
    try:
        s3.head_bucket(**bucket)
    except ClientError as error:
        if error.response["Error"]["Code"] in ("404", "NoSuchBucket"):
            return False
        raise
    return True
