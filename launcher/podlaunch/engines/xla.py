"""torch_xla's two engines: a process on each chip, or a process on each host that sees all devices as one."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping

from podlaunch.engines.base import Engine, Environment, Trainer
from podlaunch.engines.placement import Launch, Placement
from podlaunch.engines.sharding import Sharding
from podlaunch.errors import InputError
from podlaunch.spec import hardware
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch_payload.train import arguments
from podlaunch_payload.train.recipe import WITHOUT_SHARDED_WEIGHTS, Recipe
from podlaunch_payload.train.xla import DEVICES_VARIABLE, MODE_VARIABLE, PORT_VARIABLE, SPAWN, SPMD
from podlaunch_payload.yamlfile import Document

PACKAGE = "torch-xla"
TRAINER = Trainer(
    "xla",
    needs=("transformers>=5.3", "trl>=0.24"),  # an older Trainer has no _clip_grad_norm or _get_grad_norm
    tested_in="xla-cpu",
    pads_to_max_length=True,  # XLA would compile anew for every other shape
    tiles_logits=False,
    fuses_attention=False,
    trains_text_only=True,
    has_fp16=False,
    has_qlora=False,
    continues_adapters=False,
)
_PLATFORM = "linux-x86_64"
_CPU_DEVICES = "CPU_NUM_DEVICES"


class _Xla(Engine):
    package = PACKAGE
    trainer = TRAINER
    environments: Mapping[str, str] = {"cpu": "xla-cpu", "tpu": "tpu"}
    alternatives = "deepspeed or torchrun"
    cpu_variables: Mapping[str, str] = {"PJRT_DEVICE": "CPU"}
    linux_dependency = "XLA"

    @abstractmethod
    def _processes(self, place: Placement) -> int:
        """Return the number of processes on one host."""

    @abstractmethod
    def _cpu_devices(self, slots: int, given: str | None = None) -> int:
        """Return the number of CPU devices that stand in for `slots` chips. `given` is the job's own number."""

    def launch(self, place: Placement) -> Launch:
        cluster, host, processes = place.cluster, place.cluster.hosts[place.worker], self._processes(place)
        place.require_even_slots(self.name)
        env = {
            MODE_VARIABLE: self.name,
            DEVICES_VARIABLE: str(count_devices(cluster)),
            PORT_VARIABLE: str(place.rendezvous_port),
            "XLA_PERSISTENT_CACHE_PATH": str(host.folders.ops(place.environment) / self.name),
        }
        # `hosts_used` clears the device's name when a job leaves the stack's TPUs idle.
        if cluster.accelerator != "tpu" or not cluster.device_name:
            env[_CPU_DEVICES] = str(self._cpu_devices(place.slots))
            env["TF_CPP_MIN_LOG_LEVEL"] = "2"  # otherwise each compilation for the CPU prints a deprecation warning
        spawner = [place.python, "-P", "-m", "podlaunch_payload.train.xla.spawner", str(processes)]
        return Launch(
            command=[*spawner, *place.rank_command],
            ranks=processes,
            env=env,
            interpreter_flags=["-P", "-m", "podlaunch_payload.train.xla.start"],
        )

    def ranks(self, cluster: Cluster) -> int:
        return count_devices(cluster)

    def hosts_used(self, cluster: Cluster, variables: dict[str, str]) -> Cluster:
        if variables.get("PJRT_DEVICE", "TPU" if cluster.accelerator == "tpu" else "CPU") != "CPU":
            return cluster
        # XLA's CPU device has no link between processes, so the first host stands in for the whole stack.
        slots = self._cpu_devices(sum(host.slots for host in cluster.hosts), variables.get(_CPU_DEVICES))
        return dataclasses.replace(cluster, hosts=[dataclasses.replace(cluster.hosts[0], slots=slots)], device_name="")

    def check_job(self, job: Job, environment: Environment, cluster: Cluster, document: Document) -> None:
        _check_stack(environment, cluster, document)
        if job.is_shell:
            raise document.error(
                ("script",), f"{self.name} cannot run a shell script. Name the Python script that it starts."
            )
        if job.train:
            _check_recipe(job.train, document)

    def not_rehearsed(self, accelerator: str, ranks: int, rehearsed_ranks: int) -> list[str]:
        return ["XLA runs as one process here, so nothing crosses between chips or hosts"]

    def _bad_device_count(self, given: str, allowed: str) -> InputError:
        return InputError(f"env.{_CPU_DEVICES}: {self.name} cannot run on {given!r:.40} CPU devices. Give {allowed}.")


class Spawn(_Xla):
    name = SPAWN

    def _processes(self, place: Placement) -> int:
        # The two devices of a v2 or v3 chip are threads of one process. Those of a TPU7x each take a process.
        return place.slots * (2 if hardware.is_tpu7x(place.cluster.device_name) else 1)

    def _cpu_devices(self, slots: int, given: str | None = None) -> int:
        if given is not None and not (given.isdecimal() and int(given) == 1):
            raise self._bad_device_count(given, f"1, or use engine: {SPMD}")
        return 1

    def shardings(self, recipe: Recipe, device_kind: str) -> list[Sharding]:
        return [
            Sharding(
                "FSDP v1",
                shards_weights=True,
                flattens_weights=True,
                frozen_in_fp32=True,
                shards_checkpoints=True,
                fsdp="v1",
            )
        ]


class Spmd(_Xla):
    name = SPMD

    def _processes(self, place: Placement) -> int:
        return 1

    def _cpu_devices(self, slots: int, given: str | None = None) -> int:
        if given is None:
            return slots
        if not given.isdecimal() or int(given) < 1:
            raise self._bad_device_count(given, "a whole number from 1")
        return int(given)

    def shardings(self, recipe: Recipe, device_kind: str) -> list[Sharding]:
        return [Sharding("FSDP v2", shards_weights=True, loads_once_per_host=True, fsdp="v2")]


def count_devices(cluster: Cluster) -> int:
    """Return the number of devices that XLA sees on all hosts. A slot is a chip, and some chips have two devices."""
    return sum(host.slots for host in cluster.hosts) * hardware.devices_per_chip(cluster.device_name)


def check_under_other_engine(job: Job, environment: Environment, cluster: Cluster, document: Document) -> None:
    """Check a job whose environment has torch_xla, although its engine is neither of these two."""
    _check_stack(environment, cluster, document)
    if job.train:
        raise document.error(
            ("engine",), f"in an environment with torch_xla, `train` needs {SPAWN} or {SPMD}. Choose one."
        )


def _check_stack(environment: Environment, cluster: Cluster, document: Document) -> None:
    if cluster.platform != _PLATFORM:
        problem = f"torch_xla is built for {_PLATFORM} alone, and stack {cluster.stack} is {cluster.platform}."
        raise document.error(("engine",), f"{problem} Adopt a Linux host for it.")
    if environment.variables.get("PJRT_DEVICE") == "TPU" and cluster.accelerator != "tpu":
        raise document.error(("environment",), f"stack {cluster.stack} has no TPUs. Use xla-cpu, or leave this out.")


def _check_recipe(recipe: Recipe, document: Document) -> None:
    """Refuse what the bundled trainer cannot do on XLA."""
    args = recipe.args
    if recipe.method == "qlora":
        raise document.error(("train", "method"), "bitsandbytes does not run on XLA. Use `method: lora`.")
    if recipe.trains_token_rows:
        problem = "XLA shards the embedding, so an adapter cannot train single rows of it."
        raise document.error(("train", "special_tokens"), f"{problem} {WITHOUT_SHARDED_WEIGHTS}")
    arguments.refuse_for("xla", recipe.objective_entry, args, document)
    if args.get("max_length", 1) is None:
        raise document.error(("train", "args", "max_length"), "XLA needs rows of one length. Give a number of tokens.")
    if any(word in str(args.get("optim")) for word in ("8bit", "4bit", "paged", "fused", "bnb")):
        raise document.error(("train", "args", "optim"), "does not run on XLA. Use adamw_torch or adafactor.")
