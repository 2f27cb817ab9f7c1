"""`logged.py LOG COMMAND...`: runs a command with its output appended to LOG, and exits with the command's code.

It prints a progress line every 30 seconds, the command's first warning, and the end of the output if the command fails.
It uses the standard library only, because the Makefile runs it before anything is installed.
"""

import subprocess
import sys
from pathlib import Path

QUIET_SECONDS = 30.0
TAIL_LINES = 40


def run(log: Path, command: list[str], quiet_seconds: float = QUIET_SECONDS) -> int:
    with log.open("ab") as file:
        start, waited = file.tell(), 0.0
        with subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT) as process:
            while process.returncode is None:
                try:
                    process.wait(quiet_seconds)
                except subprocess.TimeoutExpired:
                    waited += quiet_seconds
                    print(f"  still installing, after {waited:.0f} s", file=sys.stderr, flush=True)
    lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
    if process.returncode:
        shown = [*lines[-TAIL_LINES:], f"The installation failed. Its full output is in {log}."]
    else:
        # pip can repeat a warning for every package, as it does for a local index that lacks most of them.
        warnings = [line for line in lines if line.lstrip().startswith(("WARNING", "ERROR"))]
        shown = warnings[:1]
        if len(warnings) > 1:
            shown.append(f"  {log} has this warning and {len(warnings) - 1} more.")
    for line in shown:
        print(line, file=sys.stderr)
    return process.returncode


if __name__ == "__main__":
    try:
        sys.exit(run(Path(sys.argv[1]), sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(130)
