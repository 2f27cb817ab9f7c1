"""ssh_config and known_hosts are read as OpenSSH reads them. Every login here is to a real sshd."""

import contextlib
import getpass
import subprocess
from pathlib import Path

import paramiko
import pytest

from podlaunch.errors import InputError
from podlaunch.spec.hostfile import Destination
from podlaunch.ssh import config
from podlaunch.ssh.dialer import Dialer
from podlaunch.ssh.hostkeys import Pin
from podlaunch.ssh.pool_messages import Caller
from support.sshd import make_key, plain_ssh, ssh_add
from support.waiting import require

ME = getpass.getuser()


def sign(authority, key, *flags, principal=ME, to=None):
    """Sign a key, and return the certificate, which is beside the key unless `to` names another place."""
    subprocess.run(
        ["ssh-keygen", "-q", "-s", authority, "-I", "test", "-n", principal, *flags, f"{key}.pub"], check=True
    )
    return Path(f"{key}-cert.pub").rename(to) if to else Path(f"{key}-cert.pub")


def log_in(site, server, agent=None, **settings):
    """Log in from this process, and raise whatever the login raises."""
    site.config.write_text("")
    route = config.resolve(Destination(site.name("node", server, **settings)), site.config)
    pins, caller = site.folder / "pins", Caller({"SSH_AUTH_SOCK": agent} if agent else {}, 30)
    with contextlib.ExitStack() as closers:
        assert Dialer().open(route, Pin(pins, "node", route), pins, caller, closers.callback).is_authenticated()


def refusal(site, server, **settings):
    with pytest.raises(paramiko.AuthenticationException) as raised:
        log_in(site, server, **settings)
    return str(raised.value)


@pytest.fixture
def authority(site):
    return make_key(site.folder / "authority")


@pytest.fixture
def server(site, authority):
    """Return a server that admits certificates from the authority, and no bare key but `authorized`."""
    return site.server(key=make_key(site.folder / "authorized"), more=[f"TrustedUserCAKeys {authority}.pub"])


def test_a_certificate_file_logs_in_also_at_a_jump_host(launch, site, server, authority):
    signed = sign(authority, site.key, to=site.folder / f"signed-{ME}.pub")
    settings = {"CertificateFile": site.folder / "signed-%r.pub", "IdentitiesOnly": "yes", "IdentityAgent": "none"}
    site.name("gate", server, **settings)
    site.adopt(site.name("node", server, ProxyJump="gate", **settings))
    assert plain_ssh(launch, "site", "site-0", "echo $HOME").strip() == str(server.home)

    signed.unlink()
    site.name("other", server, PKCS11Provider="/lib/card.so", ServerAliveInterval=9, **settings)
    said = " ".join(site.adopt("other", expect=3).stderr.split())
    assert f"The CertificateFile {signed} does not exist" in said and "Check User" not in said
    assert "also sets PKCS11Provider, which podlaunch does not use" in said


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa", "rsa"])
def test_a_certificate_is_found_beside_its_key_and_in_the_agent(site, server, authority, agent, kind):
    key = make_key(site.folder / kind, kind=kind)
    certificate = sign(authority, key)
    log_in(site, server, IdentityFile=key)
    log_in(site, server, IdentityFile=certificate)

    ssh_add(agent, key)
    moved = certificate.rename(site.folder / "moved.pub")
    key.unlink()
    log_in(site, server, agent)
    ssh_add(agent, "-d", moved)  # the agent keeps the bare key
    assert "was refused" in refusal(site, server, agent=agent)
    log_in(site, server, agent, CertificateFile=moved, IdentitiesOnly="yes")


def test_an_agent_may_hold_a_certificate_without_its_bare_key(site, server, authority, agent):
    key = make_key(site.folder / "short-lived", kind="rsa")
    certificate = sign(authority, key)
    ssh_add(agent, key)
    certificate.unlink()
    ssh_add(agent, "-k", "-d", f"{key}.pub")
    key.unlink()
    log_in(site, server, IdentityAgent=agent)
    assert "was refused" in refusal(site, server, IdentityAgent=agent, IdentitiesOnly="yes")


def test_a_bad_certificate_does_not_hide_its_key(site, server, authority):
    key = site.folder / "authorized"
    certificate = sign(authority, key, "-V", "20200101:20200102")
    log_in(site, server, IdentityFile=key)
    certificate.write_text("damaged")
    log_in(site, server, IdentityFile=key)


def test_a_refusal_says_what_is_wrong_with_the_certificate_or_the_agent(site, server, authority):
    sign(authority, site.key, "-V", "20200101:20200103")
    assert "it expired at 2020-01-0" in refusal(site, server)
    sign(authority, site.key, principal="somebody")
    assert f"it is for somebody, and not for {ME}" in refusal(site, server)
    stranger = sign(authority, make_key(site.folder / "stranger"))
    assert f"No private key was found for the CertificateFile {stranger}" in refusal(
        site, server, CertificateFile=stranger
    )
    assert "is not an OpenSSH certificate" in refusal(site, server, CertificateFile=f"{site.key}.pub")
    assert "No agent answers at the IdentityAgent" in refusal(site, server, IdentityAgent=site.folder / "absent")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("AuthenticationMethods publickey,password", "and then asked for password"),
        ("AuthenticationMethods password", "The host takes only password"),
    ],
)
def test_a_host_that_wants_more_than_a_key_is_told_apart_from_a_wrong_user(site, setting, expected):
    said = refusal(site, site.server(more=["Match user *", "PasswordAuthentication yes", setting]))
    assert expected in said and "Check User" not in said


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_host_is_trusted_by_its_certificate_even_after_its_key_changes(site, authority, kind):
    def certified(name, signer, *flags, principal="127.0.0.1"):
        key = make_key(site.folder / name, kind=kind)
        certificate = sign(signer, key, "-h", *flags, principal=principal)
        algorithm = "rsa-sha2-512" if kind == "rsa" else "ssh-ed25519"
        only = f"HostKeyAlgorithms {algorithm}-cert-v01@openssh.com,{algorithm}"
        return site.server(more=[f"HostKey {key}", f"HostCertificate {certificate}", only])

    site.known_hosts.write_text(f"@cert-authority 127.0.0.* {Path(f'{authority}.pub').read_text()}")
    misnamed = certified("misnamed", authority, principal="elsewhere")
    assert "it is for elsewhere, and not for 127.0.0.1" in refusal(site, misnamed, StrictHostKeyChecking="yes")
    log_in(site, certified("first", authority), StrictHostKeyChecking="yes")
    log_in(site, second := certified("second", authority), StrictHostKeyChecking="yes")
    assert "host key has changed" in refusal(site, certified("foreign", site.key))
    assert "it expired" in refusal(site, certified("old", authority, "-V", "20200101:20200102"))
    with site.known_hosts.open("a") as known_hosts:
        known_hosts.write(f"@revoked * {(site.folder / 'second.pub').read_text()}")
    assert "@revoked" in refusal(site, second)


def test_known_hosts_patterns_aliases_and_strict_checking(site):
    server, other = site.server(), make_key(site.folder / "other").with_suffix(".pub").read_text()
    own = server.host_key.with_suffix(".pub").read_text()
    assert "`StrictHostKeyChecking yes`" in refusal(site, server, StrictHostKeyChecking="yes")
    spaced = site.folder / "known hosts"
    spaced.write_text(f"gpu-*,!gpu-b\t{other}gpu-b {own}")
    assert "host key has changed" in refusal(site, server, HostKeyAlias="gpu-a", UserKnownHostsFile=f'"{spaced}"')
    assert "host key has changed" in refusal(site, server, HostKeyAlias="gpu-a", GlobalKnownHostsFile=f'"{spaced}"')
    log_in(site, server, HostKeyAlias="gpu-b", UserKnownHostsFile=f'"{spaced}"', StrictHostKeyChecking="yes")


def test_the_address_to_connect_from_and_its_family_are_used(site):
    server = site.server()
    log_in(site, server, BindAddress="127.0.0.3", AddressFamily="inet")
    assert "from 127.0.0.3" in (server.folder / "sshd.log").read_text()
    with pytest.raises(OSError):
        log_in(site, server, AddressFamily="inet6")


def test_match_and_tokens_are_resolved_as_ssh_resolves_them(tmp_path):
    require("ssh")
    file = tmp_path / "config"
    file.write_text(
        "Host gate\n HostName 127.0.0.1\n KexAlgorithms curve25519-sha256\n"
        "Host node\n HostName 127.0.0.2\n HostKeyAlias alias\n ProxyJump gate\n"
        "Match host 127.0.0.2\n User me\n CertificateFile /certs/%k-%h-%r.pub\n ControlPath /c\n ForwardAgent yes\n"
    )
    route = config.resolve(Destination("node"), file)
    assert route.certificate_files == ("/certs/alias-127.0.0.2-me.pub",)
    assert config.unused_settings(route) == ["ControlPath", "KexAlgorithms"]


def test_paramiko_reads_the_config_where_there_is_no_openssh_client(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    file = tmp_path / "config"
    file.write_text(
        "Host gate\n HostName 127.0.0.1\n"
        "Host node\n HostName 127.0.0.2\n Port 2222\n User me\n ProxyJump gate\n IdentityFile /keys/%r\n"
        " HostKeyAlias alias\n CertificateFile /certs/%k.pub\n"
    )
    route = config.resolve(Destination("node"), file)
    assert (route.address, route.port, route.user, route.jump.address) == ("127.0.0.2", 2222, "me", "127.0.0.1")
    assert route.identity_files == ("/keys/me",) and route.certificate_files == ("/certs/alias.pub",)
    file.write_text("Include other\n")
    with pytest.raises(InputError, match="Include needs the OpenSSH client"):
        config.resolve(Destination("node"), file)
