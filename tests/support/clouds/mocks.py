import asyncio
import re

import pulumi

from podlaunch.providers.google import apis
from podlaunch.spec import outputs
from podlaunch_stacks import program, remembered


def terraform_name(kind):
    return "aws_" + {
        "Role": "iam_role",
        "RolePolicy": "iam_role_policy",
        "InstanceProfile": "iam_instance_profile",
    }.get(kind, snake(kind))


def snake(name):
    return re.sub(r"(?<=[a-z0-9])([A-Z])", r"_\1", name).lower()


class Declared(pulumi.runtime.Mocks):
    """What a program asks for. An id is a reference in Terraform's language, so that it can be read there too."""

    def __init__(self, workers):
        self.resources = []
        self.cluster = None
        self._workers = workers

    def __getitem__(self, kind):
        (found,) = self.all(kind)
        return found

    def all(self, kind):
        return [inputs for found, _, inputs in sorted(self.resources, key=lambda each: each[1]) if found == kind]

    def call(self, args):
        raise AssertionError(f"unexpected call of {args.token}")

    def new_resource(self, args):
        kind = args.typ.rpartition(":")[2]
        self.resources.append((kind, args.name, args.inputs))
        if keeper := {"Pin": remembered.PinProvider, "Members": remembered.MembersProvider}.get(kind):
            return args.name, keeper().create(args.inputs).outs
        addresses = [(f"198.51.100.{worker}", f"10.130.0.{worker}") for worker in range(self._workers)]
        computed = {
            "V2Vm": {
                "networkEndpoints": [{"ipAddress": b, "accessConfigs": [{"externalIp": a}]} for a, b in addresses]
            },
            "QueuedNode": {"addresses": [list(pair) for pair in addresses]},
            "Account": {"email": "tpu@example.iam.gserviceaccount.com"},
            "Eip": {"publicIp": f"192.0.2.{args.name[-1]}"},
            "Instance": {"publicIp": f"198.51.100.{args.name[-1]}", "privateIp": f"10.130.0.{args.name[-1]}"},
        }.get(kind, {})
        address = f"{terraform_name(kind)}.{args.name}"
        references = {
            "name": f"${{{address}.name}}",
            "primaryNetworkInterfaceId": f"${{{address}.primary_network_interface_id}}",
        }
        return args.name if kind == "Instance" else f"${{{address}.id}}", references | args.inputs | computed


def forget_google_login():
    for cached in (apis.tpu, apis._session, apis._login):
        cached.cache_clear()


def run_program(stack, monkeypatch, workers=4, main=program.export_cluster):
    """In the folder of the stack's file."""
    forget_google_login()
    declared, exported = Declared(workers), {}
    asyncio.set_event_loop(asyncio.new_event_loop())
    pulumi.runtime.set_mocks(declared, project="project", stack=stack, preview=False)
    monkeypatch.setattr(pulumi, "export", exported.__setitem__)

    @pulumi.runtime.test
    def run():
        main()
        return pulumi.Output.from_input(exported[outputs.NAME]).apply(lambda value: setattr(declared, "cluster", value))

    run()
    declared.cluster = outputs.parse(declared.cluster, stack)
    return declared
