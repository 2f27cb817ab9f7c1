import json

from werkzeug import Request, Response

from support.clouds.storage import HOST_KEY


class Metadata:
    """What hosts of either cloud ask about themselves. A notice goes to all."""

    def __init__(self):
        self.has_notice = False
        self.maintenance_event = "NONE"

    def __call__(self, environ, start_response):
        request = Request(environ)
        answers = {}
        if request.method == "PUT" and request.headers.get("X-aws-ec2-metadata-token-ttl-seconds"):
            answers = {"/latest/api/token": "session"}
        elif request.headers.get("X-aws-ec2-metadata-token") == "session":
            keys = {"AccessKeyId": HOST_KEY, "SecretAccessKey": "made-up", "Token": "made-up"}
            answers = {
                "/latest/meta-data/iam/security-credentials/": "role",
                "/latest/meta-data/iam/security-credentials/role": json.dumps(keys),
                "/latest/meta-data/spot/instance-action": '{"action": "terminate"}' if self.has_notice else None,
            }
        elif request.headers.get("Metadata-Flavor") == "Google":
            answers = {
                "/computeMetadata/v1/instance/service-accounts/default/token": json.dumps({"access_token": HOST_KEY}),
                "/computeMetadata/v1/instance/preempted": str(self.has_notice).upper(),
                "/computeMetadata/v1/instance/maintenance-event": self.maintenance_event,
            }
        answer = answers.get(request.path)
        return Response(answer, 404 if answer is None else 200)(environ, start_response)
