import io
import threading

from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug import Request, Response

from support.clouds import amazon_iam
from support.clouds.faults import Refusal

HOST_KEY = "key-of-a-host"
_S3 = create_backend_app("s3")
_BUCKET_ACTIONS = {
    ("PUT", ""): "s3:CreateBucket",
    ("DELETE", ""): "s3:DeleteBucket",
    ("GET", "lifecycle"): "s3:GetLifecycleConfiguration",
    ("PUT", "lifecycle"): "s3:PutLifecycleConfiguration",
    ("PUT", "publicAccessBlock"): "s3:PutBucketPublicAccessBlock",
    ("PUT", "tagging"): "s3:PutBucketTagging",
    ("GET", "versions"): "s3:ListBucketVersions",
    ("GET", "uploads"): "s3:ListBucketMultipartUploads",
    ("GET", "location"): "s3:GetBucketLocation",
}


class Storage:
    """moto's S3 for both clouds, since Cloud Storage's XML API differs only in how it asks for create-if-absent.

    A host's own key opens what its role or its service account has been granted. The fault
    moment is `store`, at "KEY METHOD /PATH?QUERY".
    """

    def __init__(self, world):
        self.world = world
        self.requests = []
        self._lock = threading.RLock()

    @property
    def backend(self):
        return s3_backends["123456789012"]["aws"]

    def make(self, url):
        with self._lock:
            if (bucket := url.split("/")[2]) not in self.backend.buckets:
                self.backend.create_bucket(bucket, "us-east-1")
        return url

    def put(self, url, content):
        with self._lock:
            self.backend.put_object(*url.split("/", 3)[2:], content)

    def get(self, url):
        with self._lock:
            return self.backend.get_object(*url.split("/", 3)[2:]).value

    def keys(self, url):
        bucket, _, prefix = url.partition("://")[2].partition("/")
        with self._lock:
            names = list(self.backend.buckets[bucket].keys)
        return sorted(name.removeprefix(prefix).lstrip("/") for name in names if name.startswith(prefix))

    def __call__(self, environ, start_response):
        request = Request(environ)
        who = "host" if HOST_KEY in request.headers.get("Authorization", "") else "user"
        method = "DELETE" if "delete" in request.args else request.method
        self.requests.append(line := f"{who} {method} {request.full_path}")
        try:
            self.world.faults.meet("store", line)
            if who == "host":
                self._check_host(request)
            else:
                self._check_user(request)
        except Refusal as refusal:
            return Response(f"<Error><Code>{refusal}</Code></Error>", refusal.status)(environ, start_response)
        if environ.get("HTTP_X_GOOG_IF_GENERATION_MATCH") == "0":
            environ["HTTP_IF_NONE_MATCH"] = "*"
        if "Bearer" in environ.get("HTTP_AUTHORIZATION", ""):
            environ["HTTP_AUTHORIZATION"] = "AWS4-HMAC-SHA256 Credential=any/20260101/us-east-1/s3/aws4_request"
            for name in ("RAW_URI", "REQUEST_URI"):
                environ[name] = environ[name].replace("%2F", "/").replace("%2D", "-")
        with self._lock:
            return list(_S3(environ, start_response))

    def _check_user(self, request):
        action, permission = rights_for(request)
        try:
            if "Bearer" in request.headers.get("Authorization", ""):
                self.world.google.iam.require(permission, request.path)
            elif self.world.amazon.is_user(request.environ):
                # The manual tells users to add their own buckets to the policy.
                is_own = not request.path.startswith("/podlaunch-")
                self.world.amazon.require(action, None if is_own else f"arn:aws:s3:::{request.path[1:]}")
        except Refusal:
            raise Refusal("AccessDenied", 403) from None

    def _check_host(self, request):
        bucket, _, key = request.path[1:].partition("/")
        action, permission = rights_for(request)
        if "Bearer" in request.headers["Authorization"]:
            google = self.world.google
            try:
                google.iam.check(google.host_accounts(), permission, request.path, bucket)
            except Refusal:
                raise Refusal("AccessDenied", 403) from None
        else:
            is_about_objects = key or "delete" in request.args
            arn = f"arn:aws:s3:::{bucket}/{key}" if is_about_objects else f"arn:aws:s3:::{bucket}"
            if not amazon_iam.allows(self.world.amazon.host_policies(), action, arn):
                raise Refusal("AccessDenied", 403)


def _body_of(environ):
    """Read the body, and leave it there for moto."""
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    environ["wsgi.input"] = io.BytesIO(body)
    return body


def rights_for(request):
    """The S3 action and the Cloud Storage permission that a request needs.

    docs.aws.amazon.com/AmazonS3/latest/userguide/using-with-s3-policy-actions.html
    cloud.google.com/storage/docs/access-control/iam-xml
    """
    method, has_key = request.method, bool(request.path[1:].partition("/")[2])
    if request.path == "/":
        return "s3:ListAllMyBuckets", "storage.buckets.list"
    if not has_key and (action := _BUCKET_ACTIONS.get((method, next(iter(request.args), "")))):
        return action, "storage.buckets.update"
    if "delete" in request.args and b"<VersionId>" in _body_of(request.environ):
        return "s3:DeleteObjectVersion", "storage.objects.delete"
    if "uploadId" in request.args and method == "DELETE":
        return "s3:AbortMultipartUpload", "storage.multipartUploads.abort"
    if "uploadId" in request.args and method == "GET":
        return "s3:ListMultipartUploadParts", "storage.multipartUploads.listParts"
    if "uploadId" in request.args or "uploads" in request.args:
        return "s3:PutObject", "storage.multipartUploads.create"
    if method == "DELETE" or "delete" in request.args:
        return "s3:DeleteObject", "storage.objects.delete"
    if method == "PUT":
        return "s3:PutObject", "storage.objects.create"
    return ("s3:GetObject", "storage.objects.get") if has_key else ("s3:ListBucket", "storage.objects.list")
