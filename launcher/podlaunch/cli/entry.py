"""The entry point of `launch`. It tries the fast path of `ssh-all` first, and otherwise starts click."""

import gc
import os
import sys

_GC_THRESHOLD = 50_000  # imports make many objects and no garbage, so collecting often only slows the start


def main() -> None:
    if sys.platform == "win32":
        sys.stderr.write("error: podlaunch runs on Linux and macOS. On Windows, install and run it inside WSL.\n")
        sys.exit(2)
    from podlaunch.cli import fast_ssh_all

    command, failure = fast_ssh_all.from_argv(), None
    try:
        has_run = bool(command and command.run())
    except (Exception, KeyboardInterrupt) as error:
        has_run, failure = True, error
    if command and has_run and not failure and command.has_succeeded:
        os._exit(0)
    gc.set_threshold(_GC_THRESHOLD)
    from podlaunch.cli import main as full

    if not (command and has_run):
        full.main()
        return
    from podlaunch.cli.commands import ssh_all

    full.exit_after(lambda: ssh_all.conclude_fast(command, failure))
