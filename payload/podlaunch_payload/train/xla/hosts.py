"""A barrier between the hosts of an SPMD job, over their private addresses.

Under SPMD every host is rank 0 of 1, so torch_xla's own `rendezvous` waits for nobody. But every program runs on all
hosts' chips, so no host may exit while another can still launch one.
"""

import datetime
import os
import socket
from typing import Any

import torch.distributed
import torch_xla.core.xla_model as xm

from podlaunch_payload.errors import InputError
from podlaunch_payload.train.xla import PORT_VARIABLE

# Worker 0 may write a model for a long time. The agents deal with hosts that stall or die.
_TIMEOUT = datetime.timedelta(days=7)


class _Barrier:
    def __init__(self, worker: int, addresses: list[str], port: int) -> None:
        self._worker, self._workers, self._passed = worker, range(len(addresses)), 0
        options: dict[str, Any] = {"timeout": _TIMEOUT, "wait_for_workers": False}
        if worker == 0:  # left to itself, the store would listen on every interface
            family = socket.getaddrinfo(addresses[0], None)[0][0]
            options["master_listen_fd"] = socket.create_server((addresses[0], port), family=family).detach()
        self._store = torch.distributed.TCPStore(addresses[0], port, is_master=worker == 0, **options)

    def wait(self, place: str) -> None:
        """Block until every host has called this, and raise if they name different places."""
        self._store.set(f"{self._passed}/{self._worker}", place)
        places = [self._store.get(f"{self._passed}/{worker}").decode() for worker in self._workers]
        self._passed += 1
        for worker, other in enumerate(places):
            if other != places[0]:
                raise InputError(
                    f"the hosts are out of step: worker 0 is at {places[0]}, and worker {worker} at {other}. Under "
                    "SPMD, every host must call save_model, and run the same computations."
                )

    def close(self) -> None:
        """Stop using the barrier. Worker 0 serves the store, so it waits until the other hosts have stopped too."""
        self._store.set(f"left/{self._worker}", "")
        if self._worker == 0:
            self._store.wait([f"left/{worker}" for worker in self._workers])


_barriers: list[_Barrier] = []  # holds this process's barrier, once it has connected


def connect() -> None:
    """Connect this host to the others, if there are any."""
    addresses = os.environ["LAUNCH_HOSTS"].split(",")
    if len(addresses) > 1:
        _barriers.append(_Barrier(int(os.environ["LAUNCH_WORKER"]), addresses, int(os.environ[PORT_VARIABLE])))


def wait_for_all(place: str) -> None:
    """Wait until every host has finished its programs and reached the same `place`, such as "a save"."""
    for barrier in _barriers:
        xm.wait_device_ops()
        barrier.wait(place)


def disconnect() -> None:
    """Wait until every host has finished the job, and close the connection. This host may exit afterwards."""
    wait_for_all("the end of the job")
    while _barriers:
        _barriers.pop().close()
