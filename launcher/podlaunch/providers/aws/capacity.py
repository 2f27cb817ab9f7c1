"""Asks EC2 whether a zone has room for several instances at once, without starting any."""

import datetime
import time

from podlaunch.errors import LaunchError
from podlaunch.providers.aws import api
from podlaunch.providers.failures import CloudError
from podlaunch.spec.outputs import Provider

# A new reservation can take this long to show as active, and only an active one can be cancelled.
_ACTIVATION_SECONDS = 300


def require(provider: Provider, instance_type: str, count: int, zone: str) -> None:
    """Reserve the instances, which EC2 grants whole or not at all, and cancel the reservation at once.

    Raises CloudError if EC2 refuses, which costs nothing. A reservation that is granted bills until it is cancelled.
    """
    end = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=2 * _ACTIVATION_SECONDS)
    with api.client(provider, "ec2", f"find room for {count} x {instance_type} in {zone}") as ec2:
        made = ec2.create_capacity_reservation(
            InstanceType=instance_type,
            InstancePlatform="Linux/UNIX",
            AvailabilityZone=zone,
            InstanceCount=count,
            InstanceMatchCriteria="targeted",
            EndDateType="limited",  # in case this process dies before it has cancelled
            EndDate=end,
        )["CapacityReservation"]
    if made["State"] == "failed":
        raise CloudError(f"{zone} has no room for {count} x {instance_type}.", "capacity")
    _cancel(provider, made["CapacityReservationId"])


def _cancel(provider: Provider, reservation: str) -> None:
    deadline, pause = time.monotonic() + _ACTIVATION_SECONDS, 0.1
    while True:
        try:
            with api.client(provider, "ec2", f"cancel {reservation}") as ec2:
                ec2.cancel_capacity_reservation(CapacityReservationId=reservation)
            return
        except CloudError as error:
            if error.cause in ("credentials", "permission") or time.monotonic() > deadline:
                raise LaunchError(
                    f"{error}\nThat reservation may bill for about an hour. End it now with `aws ec2 "
                    f"cancel-capacity-reservation --region {provider.region} --capacity-reservation-id {reservation}`."
                ) from error
        time.sleep(pause := min(2 * pause, 10))
