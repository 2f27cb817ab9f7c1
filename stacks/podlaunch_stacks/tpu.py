"""A Cloud TPU slice: one VM or a pod, made directly or through a queued request."""

from typing import Any

import pulumi
import pulumi_gcp as gcp

from podlaunch.providers.google import apis, identity
from podlaunch.providers.google.cloud import GOOGLE
from podlaunch.providers.google.tpu import Tpu
from podlaunch.spec import cloud_names, hardware, outputs
from podlaunch.spec.stackconfig import TpuConfig
from podlaunch_stacks import boot_script, bucket, remembered, tpu_access, tpu_queue
from podlaunch_stacks.ssh_access import PRIVATE_RANGES, SshAccess

SCRATCH = "/mnt/scratch"
Options = pulumi.ResourceOptions


class TpuSlice(pulumi.ComponentResource):
    """A TPU slice. Its `cluster` attribute is what a program exports for `launch`."""

    def __init__(self, name: str, config: TpuConfig, opts: Options | None = None) -> None:
        config.check()
        project = apis.project_id(config.project)
        super().__init__("podlaunch:index:TpuSlice", name, None, opts)
        self._prefix, self._config, self._project = name, config.model_copy(update={"project": project}), project
        as_child = Options(parent=self)
        self._google = Options(parent=self, provider=gcp.Provider(name, project=project, opts=as_child))

        provider = outputs.Provider(kind="tpu", project=project)
        self._node_id = remembered.pin_identity(name, provider, project, as_child).value["name"]
        self._zone = remembered.pin_zone(name, config.candidate_zones, as_child)
        region = self._zone.apply(hardware.region_of)
        self._labels: dict[str, Any] = {**bucket.labels_of(config), cloud_names.ID_LABEL: self._node_id}
        has_firewall = not tpu_access.is_shared_vpc(self._config)
        access = SshAccess(name, config, [*PRIVATE_RANGES, tpu_access.IAP_RANGE], has_firewall, as_child)

        store, bucket_resources = bucket.declare(
            name, config, project, {**provider.model_dump(), "region": region}, as_child
        )
        network, subnet, rules = tpu_access.declare_network(
            name, self._config, region, self._node_id, access.ranges, self._google
        )
        email, grants = tpu_access.declare_account(
            name, config, project, self._node_id, store, self._google.merge(Options(depends_on=bucket_resources))
        )
        # In the spelling that the TPU API and Pulumi's classes share.
        node: dict[str, Any] = {
            "accelerator_type": config.type,
            "runtime_version": config.runtime or config.slice.generation.runtime,
            "network_config": {"network": network, "subnetwork": subnet, "enable_external_ips": config.public_address},
            "service_account": {"email": email},
            "tags": [self._node_id],
            "data_disks": self._data_disks(),
        }
        declare = self._queue if config.is_queued else self._create
        addresses = declare(node, self._metadata(access), [*bucket_resources, *rules, *grants])

        self.cluster: dict[str, Any] = {
            "format": outputs.FORMAT,
            "accelerator": "tpu",
            "device": Tpu().offer(config).device,
            "zone": self._zone,
            "price_per_hour": self._zone.apply(lambda zone: Tpu().offer(config, zone).price_per_hour),
            "hosts": pulumi.Output.all(self._node_id, addresses).apply(lambda values: self._hosts(*values)),
            "scratch": f"{SCRATCH}/{identity.USER}",
            "store": f"gs://{store}",
            "provider": {"kind": "tpu", "project": project, "zone": self._zone, "name": self._node_id},
            "ready_command": boot_script.READY_COMMAND,
            "idle_minutes": config.idle_minutes,
            "os_login": config.os_login,
            **access.output,
            **({"public_keys": []} if config.os_login else {}),
        }
        self.register_outputs({})

    def _metadata(self, access: SshAccess) -> dict[str, Any]:
        config = self._config
        script = pulumi.Output.all(self._zone, self._node_id).apply(lambda values: self._startup_script(*values))
        # The node's own setting wins over the project's.
        by_keys = {"enable-oslogin": "FALSE", "ssh-keys": access.keys.apply(identity.key_lines)}
        return {"startup-script": script, **({"enable-oslogin": "TRUE"} if config.os_login else by_keys)}

    def _startup_script(self, zone: str, node_id: str) -> str:
        config = self._config
        resource = f"queuedResources/{node_id}?force=true" if config.is_queued else f"nodes/{node_id}"
        node = f"{apis.endpoint('tpu')}/v2/projects/{self._project}/locations/{zone}/{resource}"
        return boot_script.assemble(
            "tpu",
            GOOGLE,
            {"idle_minutes": config.idle_minutes, "node": node, "metadata": outputs.metadata_url()},
            LOGIN_USER=identity.USER,
            CHIPS=config.slice.chips_per_host,
            MOUNT=SCRATCH,
            DISK_GB=config.scratch_disk_gb or 0,
            MEMORY_GB=config.scratch_memory_gb or 0,
        )

    def _data_disks(self) -> list[dict[str, Any]]:
        if not self._config.scratch_disk_gb:
            return []
        disk = gcp.compute.Disk(
            f"{self._prefix}-scratch",
            zone=self._zone,
            size=self._config.scratch_disk_gb,
            type=self._config.slice.generation.disk_type,
            labels=self._labels,
            opts=self._google.merge(Options(replace_on_changes=["size"])),
        )
        return [{"source_disk": disk.id, "mode": "READ_WRITE"}]

    def _create(self, node: dict[str, Any], metadata: dict[str, Any], dependencies: list[pulumi.Resource]) -> Any:
        """Declare the node directly, and return its workers' addresses."""
        capacity = self._config.chosen_capacity
        nested: dict[str, Any] = {
            "network_config": gcp.tpu.V2VmNetworkConfigArgs(**node["network_config"]),
            "service_account": gcp.tpu.V2VmServiceAccountArgs(**node["service_account"]),
            "data_disks": [gcp.tpu.V2VmDataDiskArgs(**disk) for disk in node["data_disks"]],
        }
        args = gcp.tpu.V2VmArgs(
            name=self._node_id,
            zone=self._zone,
            scheduling_config=None if capacity == "on-demand" else gcp.tpu.V2VmSchedulingConfigArgs(**{capacity: True}),
            metadata=metadata,
            labels=self._labels,
            description=self._description(),
            **node | nested,
        )
        options = Options(
            depends_on=dependencies,
            delete_before_replace=True,  # quota rarely covers two
            replace_on_changes=["dataDisks", "description"],
            custom_timeouts=pulumi.CustomTimeouts(create="60m", delete="60m"),
        )
        endpoints = gcp.tpu.V2Vm(self._prefix, args, self._google.merge(options)).network_endpoints
        return endpoints.apply(
            lambda workers: [
                (worker.access_configs[0].external_ip if worker.access_configs else "", worker.ip_address)
                for worker in workers
            ]
        )

    def _queue(self, node: dict[str, Any], metadata: dict[str, Any], dependencies: list[pulumi.Resource]) -> Any:
        """Declare a queued request and its node, and return the workers' addresses."""
        config = self._config
        props = {
            "parent": self._zone.apply(lambda zone: f"projects/{self._project}/locations/{zone}"),
            "name": self._node_id,
            "node": {**node, "description": self._description()},
            "metadata": metadata,
            "labels": self._labels,
            "capacity": config.chosen_capacity,
            "reservation": config.reservation or "",
            "hours": config.queue_hours or 0,
        }
        request = tpu_queue.QueuedRequest(self._prefix, props, Options(parent=self, depends_on=dependencies))
        return tpu_queue.QueuedNode(self._prefix, request, metadata, Options(parent=self)).addresses

    def _description(self) -> str:
        """Return the node's description, whose change replaces the node.

        It names the scratch space in memory, since a host makes that only as it boots.
        """
        return f"podlaunch, with {self._config.scratch_memory_gb or 0} GB of scratch space in memory"

    def _hosts(self, node_id: str, addresses: list[Any]) -> list[dict[str, Any]]:
        return [
            {
                "instance_id": f"{node_id}/{worker}",
                "address": public or private,
                "private_address": private,
                "port": self._config.ssh_port,
                "user": identity.USER,
                "slots": self._config.slice.chips_per_host,
            }
            for worker, (public, private) in enumerate(addresses)
        ]
