"""Has a cloud host run checks with its own identity. The checks are in the stacks' scripts/selfcheck.py."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from podlaunch import paths
from podlaunch.ssh.remote import Remote

_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Answer:
    passed: bool
    text: str
    may_pass: bool = False  # if it is tried again later


def run(remote: Remote, requests: Mapping[str, Mapping[str, str]]) -> dict[str, Answer]:
    """Run the named checks on one host, each with its arguments."""
    script = (paths.bundled("stacks") / "podlaunch_stacks/scripts/selfcheck.py").read_bytes()
    done = remote.run(["python3", "-I", "-", json.dumps(requests)], script, timeout=_TIMEOUT_SECONDS)
    if done.exit_code:
        failure = Answer(False, f"the check ended with code {done.exit_code}: {done.text[-500:]}", done.timed_out)
        return dict.fromkeys(requests, failure)
    return {name: Answer(**fields) for name, fields in json.loads(done.stdout).items()}
