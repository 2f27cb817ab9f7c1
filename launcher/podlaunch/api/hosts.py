"""Runs commands on a stack's hosts, and copies files to and from them."""

import dataclasses
import io
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from podlaunch.api.host_lookup import find_hosts
from podlaunch.deploy.hashing import hash_of
from podlaunch.errors import HostError, InputError, LaunchError, exit_code_of
from podlaunch.progress import Report, ignore
from podlaunch.ssh import fanout, terminal
from podlaunch.ssh.fanout import HostResult, OnWorkerOutput, ReadInput
from podlaunch.ssh.remote import Remote, try_each
from podlaunch.ssh.session import AskPassphrase, Session
from podlaunch.ssh.transfer import Sources, download, upload
from podlaunch_payload import text
from podlaunch_payload.helper import files, filesystem
from podlaunch_payload.helper.files import Entry

__all__ = ["HostResult", "Transfer", "pull", "push", "ssh", "ssh_all"]


@dataclass(frozen=True)
class Transfer:
    """The result of a copy to or from one host.

    `bytes` counts what had to be sent. `exit_code` is 0 on success, and 1 or 3 with an `error`.
    """

    worker: int
    host: str
    path: str = ""
    files: int = 0
    bytes: int = 0
    exit_code: int = 0
    error: str | None = None


def ssh_all(
    command: str | Sequence[str],
    stack: str = "local",
    *,
    workers: str | None = None,
    timeout: float | None = None,
    stdin: bytes | ReadInput | None = None,
    on_output: OnWorkerOutput | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> list[HostResult]:
    """Run a command on several hosts at once, and return each host's result.

    Args:
        command: A string is a shell line. A sequence is passed to the program exactly as it is.
        stack: The stack's name.
        workers: A selection of workers such as "0,2-3", or None for all.
        timeout: Seconds after which the command is ended.
        stdin: The input that every host gets: bytes, or a function that reads the next chunk.
        on_output: Called with the worker, a chunk of output, and whether the chunk is from stderr. The results then
            hold no output.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    read_input = io.BytesIO(stdin).read if isinstance(stdin, bytes) else stdin
    with Session(ask_passphrase) as session:
        hosts = find_hosts(session, stack, workers, report)
        return fanout.run_everywhere(hosts, _checked_command(command), timeout, read_input, on_output)


def ssh(
    command: str | Sequence[str] | None = None,
    stack: str = "local",
    *,
    worker: int = 0,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> int:
    """Run a shell or a command on one host, attached to this process's terminal, and return its exit code.

    Args:
        command: As for `ssh_all`. None starts a shell.
        stack: The stack's name.
        worker: The host's number.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    with Session(ask_passphrase) as session:
        (remote,) = find_hosts(session, stack, str(worker), report)
        return terminal.interact(remote, None if command is None else _checked_command(command))


def push(
    source: str | Path,
    destination: str = ".",
    stack: str = "local",
    *,
    workers: str | None = None,
    as_code: bool = False,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> list[Transfer]:
    """Copy a file or a folder to the hosts, and return each host's result.

    Args:
        source: The file or folder on this machine.
        destination: The path on each host, from the home folder if it is relative. If it is "." or ends in a slash, the
            source goes into it under its own name. A file also goes into a folder that exists.
        stack: The stack's name.
        workers: A selection of workers such as "0,2-3", or None for all.
        as_code: Leave out the files that are ignored when a job's code is sent.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """
    path = Path(os.path.abspath(Path(source).expanduser()))
    if not path.exists():
        raise InputError(text.missing_path(path))
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is neither a file nor a folder. Pipe a stream through `launch ssh-all` instead.")
    places = {name: f"{path}/{name}" for name in _walk(path, as_code)} if path.is_dir() else {"": str(path)}
    sources = Sources({files.describe_file(place, name, hash_of): place for name, place in places.items()})

    def send(remote: Remote, _: int) -> Transfer:
        is_folder = _is_parent_folder(destination) or (
            path.is_file() and remote.call(filesystem.kind_of, path=destination) == "folder"
        )
        target = posixpath.join(destination, path.name) if is_folder else destination
        root, placed = target, sources
        if path.is_file():
            root, name = posixpath.split(target)
            placed = Sources({dataclasses.replace(entry, path=name): path for entry in sources.entries})
        elif not places:
            remote.call(filesystem.make_private_folder, path=root)
        sent = upload(remote, placed, root or ".", path.name, report)
        return Transfer(remote.worker, remote.host.name, target, len(places), sent)

    return _transfer(send, stack, workers, report, ask_passphrase)


def pull(
    source: str,
    destination: str | Path = ".",
    stack: str = "local",
    *,
    workers: str | None = None,
    report: Report = ignore,
    ask_passphrase: AskPassphrase | None = None,
) -> list[Transfer]:
    """Copy a file or a folder from the hosts, and return each host's result.

    Args:
        source: The path on each host.
        destination: The path on this machine, read as for `push`. From several hosts, each copy goes into
            `destination/worker-K/`.
        stack: The stack's name.
        workers: A selection of workers such as "0,2-3", or None for all.
        report: Called with each progress event.
        ask_passphrase: Asks the user for the passphrase of a locked SSH key.
    """

    def fetch(remote: Remote, host_count: int) -> Transfer:
        tree = remote.call(filesystem.describe, path=source)
        entries = [Entry(**fields) for fields in tree["entries"]]
        name = Path(tree["root"]).name if tree["is_folder"] else entries[0].path
        target = Path(destination).expanduser()
        if host_count > 1:
            target = target / f"worker-{remote.worker}" / name
        elif _is_parent_folder(str(destination)) or (target.is_dir() and not tree["is_folder"]):
            target = files.below(target, name)
        root, renamed = target, {}
        if not tree["is_folder"]:
            root, renamed = target.parent, {target.name: name}
            entries = [dataclasses.replace(entries[0], path=target.name)]
        root.mkdir(parents=True, exist_ok=True)
        received = download(remote, tree["root"], entries, root, name, report, renamed)
        return Transfer(remote.worker, remote.host.name, str(target), len(entries), received)

    return _transfer(fetch, stack, workers, report, ask_passphrase)


def _checked_command(command: str | Sequence[str]) -> str | list[str]:
    if not command:
        raise InputError("there is no command to run. Give one, as in `launch ssh-all -- hostname`.")
    return command if isinstance(command, str) else list(command)


def _is_parent_folder(destination: str) -> bool:
    return destination in ("", ".", "..", "~") or destination.endswith(("/", "/."))


def _walk(folder: Path, as_code: bool) -> Iterator[str]:
    if not as_code:
        return files.walk(folder)
    from podlaunch.deploy import code  # slow to import

    return files.walk(folder, code.Ignores(folder, ()))


def _transfer(
    work: Callable[[Remote, int], Transfer],
    stack: str,
    workers: str | None,
    report: Report,
    ask_passphrase: AskPassphrase | None,
) -> list[Transfer]:
    """Call `work` with each host and the number of hosts. A failure on one host becomes that host's result."""

    def attempt(remote: Remote) -> Transfer:
        try:
            return work(remote, len(hosts))
        except OSError as error:  # on this machine, and perhaps for this host's files alone
            raise HostError(f"{remote.label}: {error}", "failed") from error

    def failure(remote: Remote, error: LaunchError) -> Transfer:
        return Transfer(remote.worker, remote.host.name, exit_code=exit_code_of(error), error=str(error))

    with Session(ask_passphrase) as session:
        hosts = find_hosts(session, stack, workers, report)
        outcomes = zip(hosts, try_each(hosts, attempt), strict=True)
        return [failure(remote, done) if isinstance(done, LaunchError) else done for remote, done in outcomes]
