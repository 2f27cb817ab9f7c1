"""The checkpoint bucket, which outlives its stack. Pulumi can keep a bucket of its own, but not adopt it again."""

from typing import Any

import pulumi
from pulumi.dynamic import CreateResult, DiffResult, Resource

from podlaunch.providers.registry import cloud_of
from podlaunch.spec import cloud_names, outputs
from podlaunch.spec.stackconfig import CloudConfig
from podlaunch_stacks.dynamic import Props, Provider, changed


class BucketProvider(Provider):
    """Makes the bucket if it is missing, and never deletes it. Only `launch down --delete-bucket` does that."""

    def create(self, props: Props) -> CreateResult:
        where = outputs.Provider(**props["where"])
        cloud_of(where).ensure_bucket(where, props["bucket"], props["labels"])
        return CreateResult(props["bucket"], props)

    def diff(self, _id: str, olds: Props, news: Props) -> DiffResult:
        replaces = changed(olds, news, "bucket")
        return DiffResult(changes=bool(replaces), replaces=replaces)


class KeptBucket(Resource, module="podlaunch", name="KeptBucket"):
    def __init__(self, name: str, props: dict[str, Any], opts: pulumi.ResourceOptions) -> None:
        super().__init__(BucketProvider(), f"{name}-bucket", props, opts)


def labels_of(config: CloudConfig) -> dict[str, str]:
    return config.tags | cloud_names.labels(pulumi.get_project(), pulumi.get_stack())


def declare(
    name: str, config: CloudConfig, owner: str, where: pulumi.Input[Any], opts: pulumi.ResourceOptions
) -> tuple[str, list[pulumi.Resource]]:
    """Declare the stack's bucket. Returns its name, and the resources that must exist before it is used."""
    if config.bucket:
        return config.bucket, []
    bucket = cloud_names.bucket(owner, pulumi.get_project(), pulumi.get_stack())
    return bucket, [KeptBucket(name, {"bucket": bucket, "where": where, "labels": labels_of(config)}, opts)]
