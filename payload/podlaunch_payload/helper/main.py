"""The helper's main loop. Each call runs in a thread, and is cancelled when the launcher goes away."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import os
import select
import signal
import sys
import threading
from typing import Any

from podlaunch_payload.helper import activity, commands
from podlaunch_payload.helper.frames import Fault, Frame, FrameReader, FrameWriter, Kind, Stream

# sshd does not notice a laptop that vanished, so the helper has to.
ABANDONED_SECONDS = 180


def serve() -> None:
    _reset_process_state()
    writer = FrameWriter(functools.partial(commands.write_all, 1))
    reader = FrameReader(_receive)
    streams: dict[int, Stream] = {}
    threading.Thread(target=activity.keep_touching, args=(streams,), daemon=True).start()
    try:
        while True:
            frame = reader.read()
            if frame.kind == Kind.CALL:
                streams[frame.call] = Stream(frame.call, writer)
                threading.Thread(target=_answer, args=(streams, frame)).start()
                continue
            if frame.kind == Kind.BULK_DATA:
                frame = _module("bulk_channels").fetch(frame)
            stream = streams.get(frame.call)
            if stream:
                stream.deliver(frame)
    except OSError:
        pass
    finally:
        for stream in list(streams.values()):
            stream.deliver(Frame(Kind.CANCEL, stream.call))


def _reset_process_state() -> None:
    """Undo what the account's start-up files may have done to the folder, PATH, umask and signals."""
    with contextlib.suppress(OSError):
        os.chdir(os.path.expanduser("~"))
    path = [folder for folder in os.environ.get("PATH", "").split(":") if folder]
    path += [folder for folder in ("/usr/local/bin", "/usr/bin", "/bin") if folder not in path]
    os.environ["PATH"] = ":".join(path)
    os.umask(os.umask(0) & 0o077)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(1))


def _module(name: str) -> Any:
    return importlib.import_module(f"podlaunch_payload.helper.{name}")


def _receive(size: int) -> bytes:
    if not select.select([0], [], [], ABANDONED_SECONDS)[0]:
        return b""
    return os.read(0, size)


def _answer(streams: dict[int, Stream], frame: Frame) -> None:
    """Run the function that a CALL frame names, and send its result or a fault."""
    stream = streams[frame.call]
    activity.touch()
    try:
        module, function, args, kwargs = frame.value()
        # Imported on first use, so that the first command does not wait for every module.
        stream.send_control(Kind.RESULT, getattr(importlib.import_module(module), function)(stream, *args, **kwargs))
    except OSError as error:
        mismatch = isinstance(error, _module("files").MismatchError)
        cause = "mismatch" if mismatch else errno.errorcode.get(error.errno or 0, "failed")
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        stream.send_control(Kind.FAULT, Fault(cause=cause, message=message))
    except Exception:
        import traceback

        stream.send_control(Kind.FAULT, Fault(cause="failed", message=traceback.format_exc()))
    finally:
        del streams[frame.call]
