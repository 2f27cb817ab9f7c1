"""A cloud stack's bucket, which exists before its hosts and after them."""

from dataclasses import dataclass

from podlaunch.errors import RefusedError
from podlaunch.progress import size_text
from podlaunch.providers.registry import cloud_of, is_bucket_url, kind_of
from podlaunch.provision.state_cache import CachedStack
from podlaunch.provision.workspace import Workspace
from podlaunch.spec import cloud_names
from podlaunch.spec.outputs import Provider
from podlaunch.spec.stackconfig import CloudConfig


@dataclass(frozen=True)
class Bucket:
    """A stack's bucket, and how much it holds."""

    url: str
    objects: int
    bytes: int
    is_own: bool  # made by the stack, and not one that the user had

    def __str__(self) -> str:
        noun = "object" if self.objects == 1 else "objects"
        usage = f"{self.objects:,} {noun}, {size_text(self.bytes)}"
        return f"{self.url} ({usage if self.objects else 'empty'})"


def make(workspace: Workspace, zones: list[str]) -> tuple[str, str]:
    """Make the stack's bucket ahead of the stack, which then adopts it.

    Returns the bucket's URL, or "" for a program of the user's own, and the AWS profile.
    """
    config, (provider, url) = workspace.config(), by_config(workspace)
    if provider and isinstance(config, CloudConfig) and not config.bucket:
        provider = provider.model_copy(update={"region": kind_of(config).regions(config, provider, zones)[0]})
        labels = config.tags | cloud_names.labels(workspace.project, workspace.stack)
        cloud_of(provider).ensure_bucket(provider, url.split("/")[2], labels)
    return url, provider.profile if provider else ""


def find_bucket(cached: CachedStack) -> tuple[Provider, Bucket] | None:
    """Return the stack's bucket and its cloud account, or None if there is no bucket.

    This also works for a stack that this machine has never seen up.
    """
    workspace, provider, url = cached.workspace, cached.provider, cached.store
    if not provider or not url:
        provider, url = by_config(workspace)
    if provider is None or not is_bucket_url(url):
        return None
    name = url.split("/")[2]
    usage = cloud_of(provider).bucket_usage(provider, name)
    is_own = name == _own_bucket(workspace, provider)
    return (provider, Bucket(url, usage.objects, usage.bytes, is_own)) if usage else None


def delete_bucket(provider: Provider, bucket: Bucket) -> None:
    refuse_foreign(bucket)
    cloud_of(provider).delete_bucket(provider, bucket.url.split("/")[2])


def refuse_foreign(bucket: Bucket) -> None:
    """Raise RefusedError if the bucket is one that the user had, since podlaunch never deletes those."""
    if not bucket.is_own:
        raise RefusedError(f"{bucket.url} was not made by this stack, so it is never deleted. Drop --delete-bucket.")


def _own_bucket(workspace: Workspace, provider: Provider) -> str:
    return cloud_names.bucket(provider.account or provider.project, workspace.project, workspace.stack)


def by_config(workspace: Workspace) -> tuple[Provider | None, str]:
    """Return the stack's cloud and its bucket's URL, going by its file. The bucket need not exist."""
    config = workspace.config()
    if not isinstance(config, CloudConfig):
        return None, ""
    cloud = cloud_of(config)
    provider = cloud.login(config)
    return provider, f"{cloud.bucket_scheme}://{config.bucket or _own_bucket(workspace, provider)}"
