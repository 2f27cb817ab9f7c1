"""Where `launch` starts: with the quick `ssh-all` if that will do, and otherwise with click."""

import gc
import os
import sys

_ALLOCATIONS_A_COLLECTION = 50_000  # imports make many objects and no garbage


def main() -> None:
    if sys.platform == "win32":
        sys.stderr.write("error: podlaunch runs on Linux and macOS. On Windows, install and run it inside WSL.\n")
        sys.exit(2)
    from podlaunch.cli import fast_ssh_all

    command, failure = fast_ssh_all.prepared(), None
    try:
        has_run = bool(command and command.run())
    except (Exception, KeyboardInterrupt) as error:
        has_run, failure = True, error
    if command and has_run and not failure and command.has_succeeded:
        os._exit(0)
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    from podlaunch.cli import main as full

    if not (command and has_run):
        full.main()
        return
    from podlaunch.cli.commands import ssh_all

    full.exit_after(lambda: ssh_all.conclude_quick(command, failure))
