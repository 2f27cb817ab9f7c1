"""Real OpenSSH servers: logging in, host keys, odd accounts and dead links."""

import getpass
import os
import subprocess
import termios

import pytest

from support.sshd import Site, make_key, ssh_add
from support.terminal import Terminal
from support.waiting import require


def homes(launch, **options):
    return [result["stdout"].strip() for result in launch.json("ssh-all", "-s", "site", "--", "pwd", **options)]


def test_names_resolve_through_includes_and_known_hosts_is_never_written(launch, site):
    first, second = site.server(), site.server()
    site.name("alpha", first)
    included = site.config.rename(site.folder / "included")
    site.config.write_text(f"Include {included}\nHost 127.0.0.1\n  IdentityFile {site.key}\n")
    site.adopt("# two hosts", "alpha slots=2", f"{getpass.getuser()}@127.0.0.1:{second.port}")
    assert homes(launch) == [str(first.home), str(second.home)]
    (stack,) = [stack for stack in launch.json("stacks") if stack["name"] == "site"]
    assert [(host["slots"], host["private_address"]) for host in stack["hosts"]] == [(2, "127.0.0.1"), (1, "127.0.0.1")]
    assert not site.known_hosts.exists()
    assert first.logins() == 1
    launch("down", "--stack", "site", "-y")
    assert first.home.exists() and first.process.poll() is None


def test_without_an_ssh_client_the_config_is_still_read(launch, site):
    server = site.server()
    site.adopt(site.name("node", server), env={"PATH": "/nonexistent"})
    assert homes(launch) == [str(server.home)]


def test_gpus_are_detected(launch, site):
    tools = site.folder / "bin"
    tools.mkdir()
    (tools / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4'; echo 'NVIDIA L4'\n")
    (tools / "nvidia-smi").chmod(0o755)
    site.adopt_new(1, path=f"{tools}:/usr/bin:/bin")
    (stack,) = [stack for stack in launch.json("stacks") if stack["name"] == "site"]
    assert (stack["accelerator"], stack["device"], stack["hosts"][0]["slots"]) == ("gpu", "NVIDIA L4", 2)
    assert "hosts:1: node0 has 2 GPUs" in site.adopt("node0 slots=4", expect=2).stderr
    assert launch.json("run", "--stack", "site", "--dry-run")["environment"] == "cuda"


def test_a_changed_host_key_is_refused_until_it_is_accepted(launch, site):
    (server,) = site.adopt_new(1)
    server.stop()
    make_key(server.host_key)
    server.start()
    launch.kill("podlaunch.ssh.pool")
    assert "host key has changed" in launch("ssh-all", "-s", "site", "--", "true", expect=3).stderr
    assert "host key has changed" in site.adopt("node0", expect=3).stderr
    assert server.logins() == 0
    site.adopt("node0", flags=["--accept-new-keys"])
    assert homes(launch) == [str(server.home)]


def test_first_contact_heeds_the_users_known_hosts(launch, site):
    server = site.server()
    other = make_key(site.folder / "other").with_suffix(".pub").read_text()
    site.known_hosts.write_text(f"not a key line\n[127.0.0.1]:{server.port} {other}")
    subprocess.run(["ssh-keygen", "-H", "-f", site.known_hosts], capture_output=True)
    before = site.known_hosts.read_text()
    assert str(site.known_hosts) in site.adopt(site.name("node", server), expect=3).stderr
    assert site.known_hosts.read_text() == before


def test_the_right_key_is_found_in_a_crowded_agent(launch, site, agent):
    launch.env["SSH_AUTH_SOCK"] = agent
    ssh_add(agent, *(make_key(site.folder / f"spare{index}") for index in range(8)), site.key)
    server = site.server()
    site.key.unlink()
    site.adopt(site.name("node", server))
    assert homes(launch) == [str(server.home)]


def test_a_passphrase_is_asked_for_once(launch, site):
    make_key(site.key, "open sesame")
    names = [site.name(f"node{index}", site.server()) for index in range(2)]
    assert "ssh-add" in site.adopt(*names, expect=3).stderr
    asker = launch.write("askpass", f'#!/bin/sh\necho asked >> "{launch.signals}/asked"\necho open sesame\n')
    asker.chmod(0o755)
    site.adopt(*names, env={"SSH_ASKPASS": str(asker)})
    assert len(homes(launch)) == 2
    assert (launch.signals / "asked").read_text() == "asked\n"


@pytest.mark.parametrize(
    ("typed", "exit_code"),
    [
        pytest.param(b"open sesame\n", 0, id="passphrase"),
        # Heavy, since after Ctrl-C the command waits some seconds for the host's thread, which is still at the prompt.
        pytest.param(b"\x03", 130, id="ctrl-c", marks=pytest.mark.heavy),
    ],
)
def test_the_echo_is_off_at_the_passphrase_prompt_and_on_again_afterwards(launch, site, typed, exit_code):
    make_key(site.key, "open sesame")
    hostfile = launch.write("hosts", site.name("node", site.server()))
    words = ("--hostfile", hostfile, "--ssh-config", site.config, "--scratch", "scratch")
    terminal = Terminal(launch, "adopt", "site", *words)
    terminal.expect(b"Passphrase for")
    assert not termios.tcgetattr(terminal.master)[3] & termios.ECHO
    terminal.type(typed)
    assert terminal.process.wait() == exit_code
    assert termios.tcgetattr(terminal.master)[3] & termios.ECHO
    os.close(terminal.master)
    if exit_code:  # the interrupted attempt must not get in the way of the next
        terminal = Terminal(launch, "adopt", "site", *words)
        terminal.expect(b"Passphrase for")
        terminal.type(b"open sesame\n")
        assert terminal.process.wait() == 0
        os.close(terminal.master)


def test_a_refused_login_names_the_keys_that_were_tried(site):
    stranger = make_key(site.folder / "stranger")
    refusal = site.adopt(site.name("node", site.server(), IdentityFile=stranger), expect=3).stderr
    assert "was refused" in refusal and str(stranger) in refusal


def test_jump_hosts_are_chained_in_order_and_shared(launch, site):
    own_key = make_key(site.folder / "outer-key")
    inner, targets = site.server(), [site.server(), site.server()]
    outer = site.server(key=own_key, more=[f"PermitOpen 127.0.0.1:{inner.port}"])
    site.name("outer", outer, IdentityFile=own_key)
    site.name("inner", inner)
    site.adopt(*(site.name(f"node{index}", each, ProxyJump="outer,inner") for index, each in enumerate(targets)))
    assert homes(launch) == [str(each.home) for each in targets]
    assert (outer.logins(), inner.logins()) == (1, 1)


def test_a_proxy_command_runs_in_a_shell_and_its_complaint_is_shown(launch, site):
    server = site.server()
    proxy = f"touch {launch.signals}/%n && exec {require('nc')} %h %p"
    site.adopt(site.name("node", server, ProxyCommand=proxy))
    assert homes(launch) == [str(server.home)] and (launch.signals / "node").exists()
    broken = site.name("broken", server, ProxyCommand="echo token expired >&2")
    assert "token expired" in site.adopt(broken, expect=3).stderr


@pytest.fixture(scope="module")
def scripted_login(module_project):
    """Return a site, its host `node`, and the script that the host runs in place of a login shell."""
    module_project.sites.append(site := Site(module_project))
    script = site.folder / "login"
    script.touch(0o755)
    site.name("node", server := site.server(force_command=script))
    return site, server, script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shell", "start_up"),
    [
        ("bash", "echo hello; printf 'no newline'; echo oops >&2; cd /; set -x; export PATH=/nowhere; umask 777"),
        ("bash", "read answer"),
        ("bash", "exec /bin/sh"),
        ("bash", "(while echo tick; do sleep 0.05; done) & export PYTHONHOME=/nowhere"),
        ("zsh", "echo hello"),
        ("fish", "echo hello"),
        ("tcsh", "echo hello"),
    ],
)
def test_any_login_shell_and_start_up_file_will_do(shared, scripted_login, shell, start_up):
    site, server, script = scripted_login
    script.write_text(f'#!/bin/bash\n{start_up}\nexec {require(shell)} -c "$SSH_ORIGINAL_COMMAND"\n')
    logins = server.logins()
    site.adopt("node", flags=["-y"])
    assert server.logins() == logins + 1  # so this case's script has run
    (result,) = shared.json("ssh-all", "-s", "site", "--", "pwd; sleep 0.2; cat", stdin="it's $exact\n")
    assert (result["stdout"], result["stderr"]) == (f"{server.home}\nit's $exact\n", "")


def test_an_account_that_runs_nothing_is_quoted(site):
    server = site.server(force_command="echo Please login as the user ubuntu")
    assert "Please login as the user ubuntu" in site.adopt(site.name("node", server), expect=3).stderr


def test_a_dead_host_does_not_hide_the_others(launch, site):
    alive, dead = site.adopt_new()
    dead.stop()
    results = launch.json("ssh-all", "-s", "site", "--", "pwd", expect=3)
    assert [(result["exit_code"], result["stdout"]) for result in results] == [(0, f"{alive.home}\n"), (None, "")]
    assert "worker 1 (node1) is unreachable" in results[1]["error"]


@pytest.mark.heavy
def test_a_frozen_link_meets_a_deadline_during_between_and_before_commands(launch, site):
    launch.env["LAUNCH_SSH_TIMEOUT"] = "4"
    relay = site.relay(site.server())
    site.adopt(site.name("steady", site.server()), site.name("frozen", relay))
    process = launch.spawn("ssh-all", "-s", "site", "--", "echo begun; [ $LAUNCH_WORKER = 0 ] || sleep 600")
    process.stdout.readline(), process.stdout.readline()
    relay.flowing.clear()
    assert process.wait() == 3
    assert "frozen) is unreachable: no answer" in process.stderr.read()
    assert [bool(home) for home in homes(launch, expect=3)] == [True, False]
    relay.flowing.set()
    assert all(homes(launch))
    relay.flowing.clear()
    assert [bool(home) for home in homes(launch, expect=3)] == [True, False]
    relay.flowing.set()
