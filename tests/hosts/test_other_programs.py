"""`forward` and `ssh-config`."""

import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request

from support.sshd import free_port, plain_ssh
from support.waiting import require, wait_for


def own_port(process):
    return int(re.match(r"http://127.0.0.1:(\d+) leads to", process.stdout.readline())[1])


def test_forward_serves_a_runs_output_from_its_environment_until_ctrl_c(launch):
    launch.job("(OUTPUT / 'blob').write_bytes(os.urandom(9 << 20))")
    launch("run")
    port = free_port()
    assert "would lead to itself" in launch("forward", f"{port}:{port}", expect=2).stderr
    assert "is not a port" in launch("forward", "6006:", expect=2).stderr
    serving = launch.spawn("forward", "--run", "r", port, "--", f"python -u -m http.server -b 127.0.0.1 {port}")
    here = own_port(serving)
    assert "[0] Serving HTTP" in serving.stdout.readline()
    with urllib.request.urlopen(f"http://127.0.0.1:{here}/blob") as answer:
        assert answer.read() == (launch.results() / "output/blob").read_bytes()
    serving.send_signal(signal.SIGINT)
    assert serving.wait() == 130
    wait_for(lambda: not launch.processes("http.server"))
    assert launch("forward", port, "--", "exit 7", expect=7)


def test_forward_carries_both_ways_with_half_a_close_and_says_when_nothing_listens(launch, site):
    site.adopt_new(1)
    port = free_port()
    forwarding = launch.spawn("forward", "--stack", "site", f"0:{port}")
    here = own_port(forwarding)
    with socket.create_connection(("127.0.0.1", here)) as early:
        assert early.recv(1) == b"" and f"nothing listens on port {port}" in forwarding.stderr.readline()
    with socket.create_server(("127.0.0.1", port)) as server, socket.create_connection(("127.0.0.1", here)) as client:
        client.sendall(sent := os.urandom(50_000))
        client.shutdown(socket.SHUT_WR)
        with server.accept()[0] as accepted, accepted.makefile("rb") as reading:
            accepted.sendall(reading.read()[::-1])
        assert client.makefile("rb").read() == sent[::-1]


def test_plain_ssh_and_rsync_reach_hosts_behind_a_jump_and_a_proxy_and_refuse_another_key(launch, site):
    require("nc")
    gate, behind, proxied = (site.server() for _ in range(3))
    site.name("gate", gate)
    proxy = f'{sys.executable} -c \'import os; os.execvp("nc", ["nc", "%h", "%p"])\' # 100%%'
    site.adopt(site.name("a", behind, ProxyJump="gate"), site.name("b", proxied, ProxyCommand=proxy))
    homes = [result["stdout"] for result in launch.json("ssh-all", "--stack", "site", "--", "echo $HOME")]
    assert [plain_ssh(launch, "site", f"site-{worker}", "echo $HOME") for worker in (0, 1)] == homes
    assert plain_ssh(launch, "local", "local-1", "echo $HOME").endswith("host-1/home\n")

    plain_ssh(launch, "site", "site-0", "true")
    copying = [require("rsync"), "-e", "ssh -F ../own_config", "hosts", f"site-0:{launch.root}/copy"]
    subprocess.run(copying, cwd=launch.folder, check=True)
    assert (launch.root / "copy").read_text() == "a\nb\n"
    keys = launch.home / "adopted/site/known_hosts"
    keys.write_text(keys.read_text().replace("site-0 ", "site-x ").replace("site-1 ", "site-0 "))
    assert b"verification failed" in subprocess.run(copying, cwd=launch.folder, capture_output=True).stderr
