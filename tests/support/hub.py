import hashlib
import json
import re
import socket
import threading

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server


def point_client_at(url, cache, monkeypatch):
    """Make the Hub's client in this process use a stand-in and an empty cache.

    The client reads its variables once, on import, so its settings are changed in place. A look-up of any other
    host fails the test, in case a later release of the client has a setting that is not changed here.
    """
    from huggingface_hub import HfFileSystem, constants, hf_api  # slow to import

    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache / "hub"),
        "HF_TOKEN_PATH": str(cache / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    HfFileSystem.clear_instance_cache()
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the Hub's client tried to reach {host}")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)


class Hub:
    """As much of the Hugging Face Hub as a download, a gated model and an upload take. Every file is a small one."""

    def __init__(self):
        self.repositories = {}
        self.requests = []  # as "GET /path"
        self._published = {}  # by model: its commits' files, oldest first
        self._faults = []
        self._server = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, model, files):
        """Adds a commit to a public model's main branch, and returns its hash."""
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._published.setdefault(model, {})[commit] = files
        return commit

    def fail(self, pattern, status, times=1, after=0):
        """Answers with `status` to so many of the requests that match, as in "GET .*safetensors"."""
        self._faults.append((pattern, iter([None] * after + [status] * times)))

    def _download(self, request, model, action, revision, name):
        commits = self._published[model]
        commit = list(commits)[-1] if revision == "main" else revision
        if commit not in commits:
            return Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        files, headers = commits[commit], {"X-Repo-Commit": commit}
        if action == "tree":
            return _json([{"type": "file", "path": path, "size": len(files[path]), "oid": commit} for path in files])
        if name not in files:
            return Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = files[name] if isinstance(files[name], bytes) else files[name].encode()
        return Response(content, headers=headers | {"ETag": hashlib.sha1(content).hexdigest()})

    def _answer(self, request):
        self.requests.append(line := f"{request.method} {request.path}")
        for pattern, statuses in self._faults:
            if re.search(pattern, line) and (status := next(statuses, None)):
                return Response(status=status)
        asked = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(resolve|tree)/([^/]+)/?(.*)", request.path)
        if asked and asked[1] in self._published:
            return self._download(request, *asked.groups())
        if "forbidden/resolve/" in request.path:
            return Response(status=403)
        if "/resolve/" in request.path:
            return Response(
                status=401, headers={"X-Error-Code": "GatedRepo" if "gated" in request.path else "RepoNotFound"}
            )
        if request.headers.get("Authorization") != "Bearer made-up-token":
            return Response(status=401)
        if request.path == "/api/repos/create":
            name = f"{request.json['organization']}/{request.json['name']}"
            is_private = request.json.get("private") or request.json.get("visibility") == "private"
            self.repositories.setdefault(name, {"private": is_private, "files": []})
            return _json({"url": f"{self.url}/{name}"})
        owner, short, *action = request.path.removeprefix("/api/models/").split("/")
        repository = self.repositories.get(name := f"{owner}/{short}")
        if action[:1] == ["preupload"]:
            return _json(
                {
                    "files": [
                        {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for f in request.json["files"]
                    ]
                }
            )
        if action[:1] == ["tree"]:
            return _json([{"type": "file", "path": path, "size": 1, "oid": "c" * 40} for path in repository["files"]])
        if action[:1] == ["commit"]:
            lines = [json.loads(line) for line in request.data.splitlines()]
            added, gone = (
                {line["value"]["path"] for line in lines if line["key"] == key} for key in ("file", "deletedFile")
            )
            repository["files"] = sorted({*repository["files"], *added} - gone)
            return _json({"commitUrl": f"{self.url}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40})
        siblings = [{"rfilename": path} for path in repository["files"]]
        return _json({"id": name, "private": repository["private"], "siblings": siblings, "sha": "b" * 40})


def _json(value):
    return Response(json.dumps(value), mimetype="application/json")
