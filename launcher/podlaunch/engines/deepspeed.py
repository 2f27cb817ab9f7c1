"""DeepSpeed's launcher, run on every host with --no_ssh, so that no host holds a private key."""

from podlaunch.engines.placement import Launch, Placement
from podlaunch_payload.train.patches.joining import MUST_JOIN_VARIABLE


def launch(place: Placement) -> Launch:
    hosts = place.cluster.hosts
    # Its launcher takes a rank's local number as the global one modulo the host's count.
    place.insist_on_even_slots("deepspeed", ", or use torchrun")
    hostfile = str(place.folder.root / "hostfile")
    return Launch(
        command=[
            *(place.python, "-P", "-m", "deepspeed.launcher.runner"),
            *("--no_ssh", "--hostfile", hostfile, "--node_rank", str(place.worker)),
            *("--master_addr", place.rendezvous_address, "--master_port", str(place.rendezvous_port)),
            *("--quiet", "--no_local_rank", "--no_python", *place.rank_command),
        ],
        ranks=place.slots,
        env={"LOCAL_WORLD_SIZE": str(place.slots), MUST_JOIN_VARIABLE: "1"},
        # Without SSH the names are only labels, and addresses can repeat.
        files={hostfile: "".join(f"worker-{worker} slots={host.slots}\n" for worker, host in enumerate(hosts))},
        payload_flags=["--deepspeed"],
    )
