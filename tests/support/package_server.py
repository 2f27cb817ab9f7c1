"""A web server on loopback for indexes, archives and git repositories."""

import base64
import contextlib
import functools
import http.server
import os
import ssl
import subprocess
import threading

from support.waiting import require

PASSWORD = os.urandom(8).hex()


def commit(project, tag):
    """Commits the project, and makes it fit to be cloned from a plain web server at `.git`."""
    git = [require("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", project]
    for words in (["init"], ["add", "."], ["commit", "-m", tag], ["tag", tag], ["update-server-info"]):
        subprocess.run([*git, *words], check=True, capture_output=True)


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves a folder, and wants a password for what is below /private."""

    def send_head(self):
        expected = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
        if not self.path.startswith("/private") or self.headers["Authorization"] == expected:
            return super().send_head()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="test"')
        self.send_header("Content-Length", "0")
        return self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(tmp_path):
    servers = []

    def start(secure=False):
        """Serves tmp_path/served, and returns its host and port."""
        server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Files, directory=tmp_path / "served")
        )
        if secure:
            pem = tmp_path / "self-signed.pem"
            flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
            subprocess.run(
                [require("openssl"), *flags.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True
            )
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pem)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        servers.append(server)
        return f"127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
