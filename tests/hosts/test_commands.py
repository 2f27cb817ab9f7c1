"""`ssh-all` and `ssh` on the local stack. test_fast_ssh_all.py covers the fast path of `ssh-all`."""

import hashlib
import json
import os
import signal
import stat
import sys
import termios

import paramiko
import psutil
import pytest

from support.sshd import make_key
from support.terminal import Terminal
from support.waiting import is_alive, linux_only, wait_for

pytestmark = pytest.mark.slow

# The fast path takes a plain `ssh-all` once the hosts are connected, but leaves any other option to the full command.
FULL_SSH_ALL = ("ssh-all", "--debug")
AWKWARD = ["two words", "it's", '"q"', "$HOME", "a&b;c", "line\nbreak", "안녕", "", "`x`", "\\n", "*"]


def test_output_is_prefixed_and_each_host_has_its_own_folders(shared):
    done = shared(*FULL_SSH_ALL, "--", "echo w$LAUNCH_WORKER; printf unfinished >&2")
    assert sorted(done.stdout.splitlines()) == ["[0] w0", "[1] w1"]
    assert sorted(done.stderr.splitlines()) == ["[0] unfinished", "[1] unfinished"]
    results = shared.json("ssh-all", "--", "pwd; echo $LAUNCH_SCRATCH")
    assert len({line for result in results for line in result["stdout"].splitlines()}) == 4
    assert [result["worker"] for result in shared.json("ssh-all", "--worker", "1", "--", "true")] == [1]


def test_several_words_are_passed_exactly(shared):
    results = shared.json("ssh-all", "--", "python3", "-c", "import json,sys;print(json.dumps(sys.argv[1:]))", *AWKWARD)
    assert [json.loads(result["stdout"]) for result in results] == [AWKWARD, AWKWARD]


def test_exit_codes_and_folding(shared):
    results = shared.json("ssh-all", "--", "exit $((LAUNCH_WORKER * 7))", expect=1)
    assert [result["exit_code"] for result in results] == [0, 7]
    missing = shared.json("ssh-all", "--", "no-such-program", "x", expect=1)[0]
    assert (missing["exit_code"], missing["stderr"]) == (127, "no-such-program: No such file or directory\n")
    assert shared("ssh-all", "--fold", "--", "echo same").stdout == "[0-1]\nsame\n"
    assert shared("ssh-all", "--fold", "--", "echo $LAUNCH_WORKER").stdout == "[0]\n0\n[1]\n1\n"
    assert shared("ssh", "--worker", "1", "--", "cat; exit 42", stdin="in", expect=42).stdout == "in"


def test_input_larger_than_the_window_reaches_a_host_while_another_ignores_it(shared):
    data = os.urandom(30_000_000)
    read = shared.signals / "read"
    digest = "sha256sum" if sys.platform == "linux" else "shasum -a 256"
    waiting = f'until [ -e "{read}" ]; do sleep .1; done'
    line = f'if [ $LAUNCH_WORKER = 0 ]; then {digest}; touch "{read}"; else {waiting}; fi'
    assert hashlib.sha256(data).hexdigest() in shared.json("ssh-all", "--", line, stdin=data)[0]["stdout"]
    both = shared.json("ssh-all", "--", "cat", stdin="to all\n")
    assert [result["stdout"] for result in both] == ["to all\n"] * 2


def test_output_larger_than_the_window_is_exact(shared):
    lines = shared(*FULL_SSH_ALL, "--worker", "0", "--", "seq", "2000000").stdout.splitlines()
    assert lines == [f"[0] {number}" for number in range(1, 2_000_001)]


def test_timeout_ends_the_command_and_keeps_its_output(shared):
    results = shared.json("ssh-all", "--timeout", "1", "--", "echo $$; exec sleep 600", expect=1)
    assert [(result["exit_code"], result["timed_out"]) for result in results] == [(124, True)] * 2
    assert not any(is_alive(result["stdout"]) for result in results)


@linux_only
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_cli_ends_the_remote_commands(shared, how):
    process = shared.spawn(*FULL_SSH_ALL, "--", "trap '' TERM HUP; setsid sleep 600 & echo $$ $!; sleep 600")
    pids = [pid for _ in range(2) for pid in process.stdout.readline().split()[1:]]
    assert len(pids) == 4 and all(map(is_alive, pids))
    process.send_signal(how)
    if how == signal.SIGINT:
        assert process.wait() == 130
        assert not any(map(is_alive, pids))
    wait_for(lambda: not any(map(is_alive, pids)))


def test_a_background_job_neither_holds_the_command_nor_dies_with_it(shared):
    (result,) = shared.json("ssh-all", "-w", "0", "--", "sleep 600 & echo $!")
    assert is_alive(result["stdout"])
    os.kill(int(result["stdout"]), signal.SIGKILL)


def test_the_pool_is_shared_private_and_replaced_when_killed(shared):
    def helpers():
        return [result["stdout"] for result in shared.json("ssh-all", "--", "echo $PPID")]

    first = helpers()
    assert helpers() == first
    (pool,) = shared.processes("podlaunch.ssh.pool")
    assert stat.S_IMODE(os.stat(os.path.dirname(pool.cmdline()[-1])).st_mode) == 0o700
    shared.kill("podlaunch.ssh.pool")
    assert helpers() != first
    wait_for(lambda: not any(map(is_alive, first)))


@pytest.mark.heavy
def test_pool_and_hosts_exit_when_idle_and_come_back_unasked(launch):
    launch("ssh-all", "--", "echo kept > file", env={"LAUNCH_IDLE_SECONDS": "3"})
    started = launch.processes()  # watching these is much cheaper than searching all processes again and again
    wait_for(lambda: not any(is_alive(process.pid) for process in started))
    wait_for(lambda: not launch.processes())
    assert launch("ssh-all", "--fold", "--", "cat file").stdout == "[0-1]\nkept\n"


def test_local_hosts_listen_on_loopback_and_take_only_their_key(shared):
    shared("up")
    servers = shared.processes("podlaunch.localhosts.server")
    addresses = [
        each.laddr for server in servers for each in server.net_connections() if each.status == psutil.CONN_LISTEN
    ]
    assert [address.ip for address in addresses] == ["127.0.0.1"] * 2
    with paramiko.Transport(tuple(addresses[0])) as transport:
        transport.start_client()
        with pytest.raises(paramiko.BadAuthenticationType) as refusal:
            transport.auth_none("anyone")
        assert refusal.value.allowed_types == ["publickey"]
        with pytest.raises(paramiko.AuthenticationException):
            transport.auth_publickey("anyone", paramiko.PKey.from_path(make_key(shared.root / "other")))


def test_down_asks_first_and_leaves_nothing(launch):
    launch("up")
    assert "-y" in launch("down", expect=2).stderr
    assert launch.json("stacks")[0]["up"]
    launch("down", "-y")
    assert not launch.json("stacks")[0]["up"]
    wait_for(lambda: not launch.processes())


def test_ssh_gives_a_shell_with_a_terminal(shared):
    terminal = Terminal(shared, "ssh", "--worker", "1")
    os.write(terminal.master, b"echo size $(stty size) on $LAUNCH_WORKER\n")
    terminal.expect(b"size 31 97 on 1")
    os.write(terminal.master, b"exit 5\n")
    assert terminal.process.wait() == 5
    assert termios.tcgetattr(terminal.master)[3] & termios.ICANON
    os.close(terminal.master)


def test_a_hosts_escape_sequences_do_not_reach_the_terminal(shared):
    terminal = Terminal(shared, *FULL_SSH_ALL, "-w", "0", "--", r"printf 'a\033]0;title\007b\033[2Jc\n'")
    terminal.expect(b"\n")
    assert terminal.process.wait() == 0
    assert terminal.seen == b"[0] abc\r\n"
    os.close(terminal.master)
