"""Buckets as this machine reaches them, and keys to them that may travel to a host."""

import functools
import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from podlaunch.errors import InputError
from podlaunch.providers.failures import explained
from podlaunch_payload.agent.protocol import BucketAccess
from podlaunch_payload.store.bucket import BucketStore

_LOAN_SECONDS = 12 * 3600
_REQUESTS_AT_ONCE = 4

Keys = dict[str, str]


def access_to(url: str, profile: str = "") -> BucketAccess:
    if url.startswith("gs://"):
        from podlaunch.providers.google import apis

        return BucketAccess(url, endpoint=apis.endpoint("storage"))
    return BucketAccess(url, _region(url.split("/")[2], profile), _amazon_endpoint())


def open_store(url: str, profile: str = "") -> BucketStore:
    keys = _own_keys(url, profile)
    keys()  # here, a missing login is explained
    return BucketStore(access_to(url, profile), keys, _REQUESTS_AT_ONCE)


def loan(access: BucketAccess, profile: str = "") -> Keys:
    """A permanent key is swapped for one that expires. Google's last an hour."""
    if access.scheme == "gs":
        from podlaunch.providers.google import apis

        return {"token": apis.access_token(afresh=True)}
    from podlaunch.providers.aws import ec2
    from podlaunch.spec.outputs import Provider

    keys, host = _own_keys(access.url, profile)(), urlsplit(access.endpoint).hostname
    if "token" in keys or (host and not re.search(r"\.(amazonaws\.com(\.cn)?|api\.aws)$", host)):
        return keys  # another maker's S3 has no STS
    where = Provider(kind="ec2", region=access.region, profile=profile)
    with ec2.client(where, "sts", "make temporary credentials") as sts:
        made = sts.get_session_token(DurationSeconds=_LOAN_SECONDS)["Credentials"]
    return _amazon_keys(made["AccessKeyId"], made["SecretAccessKey"], made["SessionToken"])


def _own_keys(url: str, profile: str) -> Callable[[], Keys]:
    if url.startswith("gs://"):
        from podlaunch.providers.google import apis

        return lambda: {"token": apis.access_token()}
    return _amazon_login(profile)


@functools.cache
def _amazon_login(profile: str) -> Callable[[], Keys]:
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    def keys() -> Keys:
        try:
            if (credentials := session().get_credentials()) is None:
                raise explained("AWS could not say who you are", "Unable to locate credentials")
            own = credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise explained("AWS could not say who you are", str(error)) from error
        return _amazon_keys(own.access_key, own.secret_key, own.token)

    session = functools.cache(lambda: boto3.Session(profile_name=profile or None))
    return keys


def _amazon_keys(key: str, secret: str, token: str | None) -> Keys:
    return {"access_key_id": key, "secret_access_key": secret, **({"token": token} if token else {})}


def _amazon_endpoint() -> str:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""


@functools.cache
def _region(bucket: str, profile: str) -> str:
    from podlaunch.providers.aws import ec2
    from podlaunch.spec.outputs import Provider

    region = ec2.bucket_region(Provider(kind="ec2", profile=profile), bucket)
    if region is None:
        raise InputError(f"there is no bucket s3://{bucket}. Check its spelling, or make it.")
    return region
