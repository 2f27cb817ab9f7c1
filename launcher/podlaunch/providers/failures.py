"""Classifies a cloud's errors by their text, which is all that comes through Pulumi."""

import re
from dataclasses import dataclass
from typing import Literal

from podlaunch.errors import Code, LaunchError, UnreachableError

Cause = Literal["credentials", "permission", "zone", "quota", "capacity", "network", "busy", "propagation", "other"]

V4_ADVICE = (
    "A project has no v4 quota until Google approves a request, or the TPU Research Cloud grants some. v5e and v6e "
    "have quota by default: try `--stack tpu-v6e-16`."
)
_BUSY_ADVICE = "This usually passes. Run it again in a few minutes."


@dataclass(frozen=True)
class Failure:
    cause: Cause
    advice: str


class CloudError(LaunchError):
    """A cloud refused or failed a call. Callers decide by `cause` whether to try again."""

    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message)
        self.cause = cause


class CloudUnreachableError(CloudError, UnreachableError):
    pass


# The first match wins. Quota comes before capacity, since Google gives both the same code.
_PATTERNS: list[tuple[str, Cause, str]] = [
    (
        r"ServiceLinkedRoleCreationNotPermitted",
        "permission",
        "An account's first spot request makes a role, which you may not do. Have an administrator run "
        "`aws iam create-service-linked-role --aws-service-name spot.amazonaws.com` once.",
    ),
    (
        r"ExpiredToken|RequestExpired|InvalidClientTokenId|AuthFailure|UnrecognizedClient|SignatureDoesNotMatch"
        r"|InvalidAccessKeyId|Unable to locate credentials|No valid credential sources|SSO.* (token|session)"
        r"|token from sso|config profile .* could not be found|failed to get shared config profile",
        "credentials",
        "Log in to AWS, with `aws sso login` or `aws configure`, and check AWS_PROFILE.",
    ),
    (
        r"default credentials|invalid_grant|invalid_rapt|Reauthentication|UNAUTHENTICATED|invalid authentication"
        r"|to refresh the access token",
        "credentials",
        "Log in to Google Cloud, with `gcloud auth application-default login`.",
    ),
    (r"account ID not allowed", "credentials", "Switch to the AWS account in which this stack was made."),
    (
        r"SERVICE_DISABLED|has not been used in project|accessNotConfigured",
        "permission",
        "Run `gcloud services enable tpu.googleapis.com compute.googleapis.com iam.googleapis.com "
        "cloudresourcemanager.googleapis.com`.",
    ),
    (
        r"BILLING_DISABLED|billing account",
        "permission",
        "Link the project to a billing account. A grant needs one too.",
    ),
    (
        r"service account \S+ (does not exist|(was )?not found)|Role \S+ does not exist in the resource's hierarchy"
        r"|Invalid IAM Instance Profile",
        "propagation",
        "A new identity can take minutes to appear, so run this again. If the stack file names it, check its spelling.",
    ),
    (r"(?s)(?=.*us-central2-b).*(Permission denied on .{0,2}locations/|Read access to project)", "zone", V4_ADVICE),
    (
        r"Permission denied on .{0,2}locations/|Read access to project .* was denied",
        "zone",
        "Google says this of a zone that it has not opened to the project, and no role changes it. Set "
        "`podlaunch:zones` to where you have quota. Check the project's id, and that a grant has not ended.",
    ),
    (r"requireOsLogin", "permission", "Your organization enforces OS Login. Set `podlaunch:os_login: true`."),
    (
        r"vmExternalIpAccess",
        "permission",
        "Your organization forbids public addresses. Set `podlaunch:public_address: false`, a network and a jump host.",
    ),
    (
        r"VcpuLimitExceeded|InstanceLimitExceeded|MaxSpotInstanceCountExceeded",
        "quota",
        "Ask for more vCPUs in AWS's Service Quotas, under EC2. They count by region, separately for P and G types and "
        "for spot, and new accounts have none.",
    ),
    (
        r"AddressLimitExceeded",
        "quota",
        "Each host with several network cards needs an Elastic IP. Release some, ask for more in Service Quotas, or "
        "use a subnet with `podlaunch:public_address: false`.",
    ),
    (
        r"(Vpc|InternetGateway)LimitExceeded",
        "quota",
        "The region has all the VPCs that it may have. Take another stack down, or set `podlaunch:vpc`.",
    ),
    (
        r"Quota '?(NETWORKS|SUBNETWORKS)",
        "quota",
        "The project has all the networks that it may have. Take another stack down, or set `podlaunch:network`.",
    ),
    (r"quota.*per ?minute", "busy", _BUSY_ADVICE),
    (r"quota.*TPUV4|TPUV4.*quota", "quota", V4_ADVICE),
    (
        r"QuotaFailure|QUOTA_EXCEEDED|quota.*(exceeded|exhausted|reached)|(exceed|exhaust|insufficient)\w* .{0,40}quota"
        r"|reached \w+ limit",
        "quota",
        "Ask for more under IAM & Admin > Quotas, or set `podlaunch:zones` to where you have some. Quota counts by "
        "zone, separately for spot; a dead node or queued request still holds its share.",
    ),
    (
        r"Insufficient\w*Capacity|ReservationCapacityExceeded|UnfulfillableCapacity|no Spot capacity|capacity-not-avail"
        r"|not supported in your requested Availability Zone|no more capacity|RESOURCE_POOL_EXHAUSTED|stockout"
        r"|insufficient (capacity|reserved)|not have enough resources|preempted"
        r"|(creat\w+ Vm|(?-i:\bFAILED\b)).* (code 13|internal error)"
        # The stacks' own failures, which carry a code so that their wording does not matter.
        rf"|{re.escape(Code.NODE_PREEMPTED.tag)}|{re.escape(Code.QUEUE_TIMEOUT.tag)}",
        "capacity",
        "Add --retry-until-up to keep trying, or choose other zones or another type.",
    ),
    (
        r"\biam[.:]\w.*(denied|not authorized)|(denied|not authorized|required|permission).*\biam[.:]\w|IamPolicy",
        "permission",
        "You may not make identities for the hosts. Ask for that right, or name one that exists, as "
        "`podlaunch:instance_profile` or `podlaunch:service_account`.",
    ),
    (
        r"UnauthorizedOperation|AccessDenied|not authorized|OptInRequired|PERMISSION_DENIED|permission.* denied"
        r"|not have .*(permission|access)|Error 403|Forbidden",
        "permission",
        "Ask your account's administrator for that permission, or name existing resources in the stack file.",
    ),
    (
        r"RequestLimitExceeded|Throttl(ed|ing)|SlowDown|InternalError|InternalFailure|Service ?Unavailable"
        r"|StatusCode: 5\d\d|\((Unavailable|5\d\d)\)|Error 500",
        "busy",
        _BUSY_ADVICE,
    ),
    (
        r"Could not connect|Connect(ion)? ?timeout|Max retries exceeded|no such host|dial tcp|timed out"
        r"|Connection (aborted|reset)|Error 50[234]|^50[234] ",
        "network",
        "Check your connection, and run this again.",
    ),
]


def classify(text: str) -> Failure:
    """Return the cause of the cloud's error that `text` quotes, and the advice for it."""
    for pattern, cause, advice in _PATTERNS:
        if re.search(pattern, text, re.IGNORECASE):
            return Failure(cause, advice)
    return Failure("other", "")


def explained(what_failed: str, output: str) -> CloudError:
    """Return an error that says what failed, quotes the cloud's `output`, and gives the next step."""
    # Google's message about read access omits the zone, which `what_failed` names.
    failure = classify(f"{output}\n{what_failed}" if "Read access to project" in output else output)
    headline = {
        "credentials": "the credentials were refused or not found",
        "permission": "permission was denied",
        "zone": "the project may not use this zone",
        "quota": "the quota is too low",
        "capacity": "there is no capacity",
        "network": "the cloud did not answer",
        "busy": "the cloud is busy, or has a fault",
        "propagation": "the hosts' identity was not found",
    }.get(failure.cause)
    quoted = "".join(f"\n  {line}" for line in output.replace(failure.advice, "").strip().splitlines())
    message = f"{what_failed}{f': {headline}' if headline else ''}.{quoted}\n{failure.advice}".strip()
    error_type = CloudUnreachableError if failure.cause in ("credentials", "network", "busy") else CloudError
    return error_type(message, failure.cause)
