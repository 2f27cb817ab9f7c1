import base64
import io
import json
import os
import urllib.parse

os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"

import boto3
from moto.core.base_backend import BackendDict
from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.ssm.models import Parameter, ssm_backends
from werkzeug import Response

from podlaunch.clouds.aws_survey import IMAGE_PARAMETER
from podlaunch.spec.hardware import INSTANCE_TYPES
from support.clouds.faults import Refusal

ACCOUNT, REGION = "123456789012", "us-east-1"
_MOTO = DomainDispatcherApplication(create_backend_app)


class Amazon:
    """moto, with what it lacks: the Deep Learning AMI, consoles with host keys, reservations, and running hosts."""

    def __init__(self, world):
        self.world = world
        self.hosts, self.groups, self.templates = {}, {}, {}
        self.reservation = {}
        self.image_mounts_after = 2
        self.account = ACCOUNT
        BackendDict.reset()
        self._session = boto3.Session("made-up", "made-up", region_name=REGION)
        self._clients = {}
        self._has_image = False
        self._answers = {}

    def client(self, service):
        with self.world.lock:
            if service not in self._clients:
                self._clients[service] = self._session.client(service, endpoint_url=self.world.urls["aws"])
        return self._clients[service]

    def release_image(self, ami):
        backend = ec2_backends[ACCOUNT][REGION]
        backend.amis[ami] = Ami(backend, ami, architecture="x86_64", public=True, root_device_name="/dev/sda1")
        name = IMAGE_PARAMETER.format("24.04")
        details = {"description": "", "allowed_pattern": "", "keyid": "", "last_modified_date": 0, "version": 1}
        parameter = Parameter(ACCOUNT, name, ami, "String", **details, data_type="text")
        ssm_backends[ACCOUNT][REGION]._parameters[name] = [parameter]
        self._has_image = True

    def states(self):
        found = self.client("ec2").describe_instances()["Reservations"]
        return {each["InstanceId"]: each["State"]["Name"] for group in found for each in group["Instances"]}

    def running(self):
        return [name for name, state in self.states().items() if state != "terminated"]

    def create_instance(self, template, zone, tags, user_data):
        self.world.faults.meet("create", zone)
        row, cards = INSTANCE_TYPES[template["instanceType"]], template["networkInterfaces"]
        (made,) = self.client("ec2").run_instances(
            ImageId=template["imageId"],
            InstanceType=row.name,
            MinCount=1,
            MaxCount=1,
            TagSpecifications=[{"ResourceType": "instance", "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}],
        )["Instances"]
        efa = sum(card["interfaceType"].startswith("efa") for card in cards)
        host = self.world.new_host(
            nvme=row.nvme_disks, gpus=row.gpus, efa=efa, image_mounts_after=self.image_mounts_after
        )
        host.machine.set(tags=tags if template["metadataOptions"]["instanceMetadataTags"] == "enabled" else None)
        self.hosts[made["InstanceId"]], self.groups[made["InstanceId"]] = host, cards[0]["securityGroups"]
        self.templates[made["InstanceId"]] = template
        self.world.boot(host, lambda machine: machine.boot_with_user_data(user_data))
        self.world.enforce_firewalls()
        self.world.faults.meet("created", zone)
        return made["InstanceId"], host

    def terminate(self, name):
        self.client("ec2").terminate_instances(InstanceIds=[name])

    def host_policies(self):
        """The policies of the instances' roles. All hosts present one key, which stands for every one of them."""
        provider = self.world.provider
        profiles = {template["iamInstanceProfile"]["name"] for template in list(self.templates.values())}
        roles = {each.inputs["role"] for each in provider.of_type("InstanceProfile") if each.id in profiles}
        policies = [each.inputs for each in provider.of_type("RolePolicy")]
        return [json.loads(each["policy"]) for each in policies if each["role"] in roles]

    def admits(self, name, is_within):
        own = [each for each in self.world.provider.of_type("SecurityGroup") if each.id in self.groups[name]]
        return not own or any(is_within(rule.get("cidrBlocks", [])) for each in own for rule in each.inputs["ingress"])

    def __call__(self, environ, start_response):
        """Go's SDK now and then closes a connection on which it is answered at once, and asks again. It gets the
        same answer then, since moto would make the resource twice."""
        if "aws-sdk-go" not in environ.get("HTTP_USER_AGENT", ""):
            return self._serve(environ, start_response)
        call = environ["HTTP_AMZ_SDK_INVOCATION_ID"]
        if call not in self._answers:
            self._answers[call] = Response.from_app(self._serve, environ, buffered=True)
        return self._answers[call](environ, start_response)

    def _serve(self, environ, start_response):
        with self.world.lock:
            if not self._has_image:
                self.release_image("ami-00000000000000001")
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        if "/s3/aws4_request" in environ.get("HTTP_AUTHORIZATION", ""):
            return self.world.storage(environ, start_response)
        asked = dict(urllib.parse.parse_qsl(body.decode(errors="replace")))
        try:
            self.world.faults.meet("aws", asked.get("Action", ""))
            answer, status = self._own_answer(asked), 200
        except Refusal as refusal:
            error = f"<Error><Code>{refusal}</Code><Message>refused</Message></Error>"
            answer, status = f"<Errors>{error}</Errors>{error}", refusal.status
        if answer is None:
            return _MOTO(environ, start_response)
        return Response(f"<Response>{answer}</Response>", status)(environ, start_response)

    def _own_answer(self, asked):
        action = asked.get("Action")
        if action == "GetCallerIdentity" and self.account != ACCOUNT:
            return f"<GetCallerIdentityResult><Account>{self.account}</Account></GetCallerIdentityResult>"
        if action == "GetConsoleOutput":
            key = self.hosts[asked["InstanceId"]].host_key
            console = f"boot\r\n-----BEGIN SSH HOST KEY KEYS-----\r\n{key} root@ip\r\n-----END SSH HOST KEY KEYS-----"
            return f"<output>{base64.b64encode(console.encode()).decode()}</output>"
        if asked.get("Attribute") == "instanceInitiatedShutdownBehavior" and asked["InstanceId"] in self.templates:
            # The default is in the EC2 API's model, at RunInstances.
            behavior = self.templates[asked["InstanceId"]].get("instanceInitiatedShutdownBehavior", "stop")
            return f"<instanceInitiatedShutdownBehavior><value>{behavior}</value></instanceInitiatedShutdownBehavior>"
        if action == "DescribeCapacityReservations":
            fields = "".join(f"<{key}>{value}</{key}>" for key, value in self.reservation.items())
            return f"<capacityReservationSet><item>{fields}</item></capacityReservationSet>"
        for name in asked.values() if action == "TerminateInstances" else ():
            if name in self.hosts:
                if self.world.faults.meet("delete", name):
                    return "<instancesSet/>"
                self.hosts[name].power_off()
        return None
