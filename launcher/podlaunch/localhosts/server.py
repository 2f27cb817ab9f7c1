"""An SSH server for one local host: loopback only, one key, commands only. Exits when left idle."""

import asyncio
import contextlib
import os
import sys
import time
from pathlib import Path

import asyncssh

from podlaunch import daemons
from podlaunch.localhosts.folder import ADDRESS, Listening, LocalHostFolder
from podlaunch_payload import records

_BLOCK = 1024 * 1024


class Server:
    def __init__(self, folder: LocalHostFolder) -> None:
        self._folder = folder
        self._sessions = 0
        self._last_used = time.monotonic()

    async def serve(self) -> None:
        """Accept sessions until the server has been idle for long enough, or its folder has been removed."""
        host_key = _key(self._folder.host_key)
        login = _key(self._folder.login_key).export_public_key().decode()
        listener = await asyncssh.listen(
            ADDRESS,
            0,
            config=None,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(login),
            process_factory=self._session,
            encoding=None,
            allow_pty=False,
            agent_forwarding=False,
            gss_host=None,
            login_timeout=30,
            window=16 * _BLOCK,
        )
        public_key = host_key.export_public_key().decode().strip()
        records.save(self._folder.listening, Listening(os.getpid(), listener.get_port(), public_key))
        lock_inode = self._folder.lock.stat().st_ino
        while self._sessions or time.monotonic() - self._last_used < daemons.idle_seconds():
            await asyncio.sleep(0.5)
            if not self._folder.lock.exists() or self._folder.lock.stat().st_ino != lock_inode:
                return

    async def _session(self, session: asyncssh.SSHServerProcess[bytes]) -> None:
        self._sessions += 1
        try:
            session.exit(await self._run(session))
        finally:
            self._sessions -= 1
            self._last_used = time.monotonic()

    async def _run(self, session: asyncssh.SSHServerProcess[bytes]) -> int:
        for folder in (self._folder.home, self._folder.scratch):
            folder.mkdir(exist_ok=True)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LAUNCH_", "PYTHON"))}
        # The Python that runs podlaunch is a supported version, so hosts find it first.
        path = f"{Path(sys.base_prefix) / 'bin'}:{os.environ.get('PATH', os.defpath)}"
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_shell(
            session.command or "exec /bin/sh",
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=self._folder.home,
            env={**inherited, "HOME": str(self._folder.home), "PATH": path, "SHELL": "/bin/sh"},
            start_new_session=True,
            limit=_BLOCK,
        )
        assert child.stdin and child.stdout and child.stderr
        feeding = asyncio.create_task(_copy_input(session.stdin, child.stdin))
        await asyncio.gather(_copy_output(child.stdout, session.stdout), _copy_output(child.stderr, session.stderr))
        feeding.cancel()
        return await child.wait()


async def _copy_input(source: asyncssh.SSHReader[bytes], target: asyncio.StreamWriter) -> None:
    with contextlib.closing(target), contextlib.suppress(OSError, asyncssh.Error):
        while data := await source.read(_BLOCK):
            target.write(data)
            await target.drain()


async def _copy_output(source: asyncio.StreamReader, target: asyncssh.SSHWriter[bytes]) -> None:
    while data := await source.read(_BLOCK):
        with contextlib.suppress(OSError, asyncssh.Error):
            target.write(data)
            await target.drain()


def _key(path: Path) -> asyncssh.SSHKey:
    """Read the private key at `path`, making it first if there is none."""
    if not path.exists():
        draft = path.with_suffix(".new")
        draft.touch(mode=0o600)
        draft.write_bytes(asyncssh.generate_private_key("ssh-ed25519").export_private_key())
        draft.replace(path)
    return asyncssh.read_private_key(path)


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(Server(LocalHostFolder(Path(sys.argv[1]))).serve())
    os._exit(0)  # closes every session at once; the helpers on them end their commands and exit
