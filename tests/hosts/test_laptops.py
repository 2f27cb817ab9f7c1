"""What differs on a user's own machine: its system, its compiler, its disks and its keys."""

import fcntl
import os
import subprocess
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from podlaunch.deploy.hostsystem import HostSystem
from podlaunch.doctor import machine
from podlaunch.ssh.login import Keyring, LockedKeyError
from podlaunch_payload.helper import files


@pytest.mark.slow
def test_windows_is_sent_to_wsl_in_one_line():
    windows = "import sys; sys.platform = 'win32'; sys.modules.update(fcntl=None, termios=None)"
    program = f"{windows}; from podlaunch.cli.entry import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "status"], capture_output=True, text=True)
    assert done.returncode == 2 and "WSL" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("system", "outcome", "words"),
    [
        (HostSystem("darwin-x86_64", (15, 0)), "warning", "Intel Macs"),
        (HostSystem("darwin-arm64", (13, 6)), "warning", "needs macOS 14"),
        (HostSystem("darwin-arm64", (15, 0)), "passed", "macOS 15"),
        (HostSystem("linux-riscv64", (2, 39)), "warning", "not supported"),
    ],
)
def test_the_doctor_says_whether_this_machine_can_train(system, outcome, words):
    check = machine.examine_system(system)
    assert check.status == outcome and words in check.detail


@pytest.mark.parametrize("passphrase", [None, "open sesame"])
@pytest.mark.parametrize(
    "make",
    [
        ed25519.Ed25519PrivateKey.generate,
        lambda: ec.generate_private_key(ec.SECP256R1()),
        lambda: rsa.generate_private_key(65537, 2048),
    ],
    ids=["ed25519", "ecdsa", "rsa"],
)
def test_a_pkcs8_key_is_read(tmp_path, make, passphrase):
    key, keyring, path = make(), Keyring(), str(tmp_path / "key.pem")
    cipher = serialization.BestAvailableEncryption(passphrase.encode()) if passphrase else serialization.NoEncryption()
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, cipher)
    )
    if passphrase:
        with pytest.raises(LockedKeyError):
            keyring.load(path)
        assert not keyring.unlock(path, "wrong") and keyring.unlock(path, passphrase)
    public = key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    assert keyring.load(path).get_base64() == public.split()[1].decode()


@pytest.mark.parametrize("is_supported", [True, False])
def test_a_mac_is_asked_to_flush_the_drive_itself(tmp_path, monkeypatch, is_supported):
    calls = []

    def control(_descriptor, command):
        calls.append(command)
        if not is_supported:  # as on a network disk
            raise OSError("not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _descriptor: calls.append("fsync"))
    files.write_atomically(tmp_path / "record", b"x")
    each = [51] if is_supported else [51, "fsync"]
    assert calls == each * 2  # the file, and then its folder


@pytest.mark.parametrize(
    ("has_openmp", "ops", "lacks"), [(False, ["cpu_adam"], True), (True, ["cpu_adam"], False), (False, [], False)]
)
def test_a_compiler_without_openmp_is_found_before_offloading_is_built(tmp_path, monkeypatch, has_openmp, ops, lacks):
    from podlaunch_payload.train.tasks.ops import missing_packages

    compiler = tmp_path / "c++"
    refusal = """case "$*" in *-fopenmp*) echo "clang: error: unsupported option '-fopenmp'" >&2; exit 1;; esac"""
    compiler.write_text(f"#!/bin/sh\n{'' if has_openmp else refusal}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    assert any("OpenMP" in what for what in missing_packages(ops).values()) == lacks
