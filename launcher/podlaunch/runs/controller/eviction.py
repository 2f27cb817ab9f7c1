"""Ends another machine's attempt of a run on the hosts that this machine is about to use for it."""

import time
from pathlib import Path

from podlaunch.engines.plan import Deployment
from podlaunch.errors import HostError
from podlaunch.progress import Event
from podlaunch.runs import stack_busy
from podlaunch.runs.record import RunRecord
from podlaunch.runs.storage.base import store_timeout
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.agent import heartbeat
from podlaunch_payload.agent.layout import AttemptFolder
from podlaunch_payload.agent.protocol import Action

_PAUSE_SECONDS = 0.3


def end_earlier_attempt(run: RunRecord, job: Job, hosts: list[Remote], deployment: Deployment, attempt: int) -> None:
    """End `attempt` if it is on these hosts, and return once it has saved, uploaded and exited."""

    def live_folders(remote: Remote) -> list[AttemptFolder]:
        default_folder = run.folder_on(remote, attempt)
        return [
            AttemptFolder(Path(holder.folder)) if holder.folder else default_folder
            for holder in stack_busy.holders_on(remote)
            if holder.run_id == run.header.run_id and holder.attempt <= attempt
        ]

    def end_on(remote: Remote) -> None:
        save_until = time.monotonic() + job.limits.save_seconds
        while folders := live_folders(remote):
            for folder in folders:
                action: Action = "stop" if time.monotonic() < save_until else "end"
                command = deployment.agent_command(remote.host, action, folder)
                result = remote.run(command, env=deployment.payload_variables(remote.host))
                if result.exit_code:
                    raise HostError(f"{remote.label}: attempt {attempt} could not be ended:\n{result.text}", "failed")
            time.sleep(_PAUSE_SECONDS)
        for folder in folders_at_start[remote.worker]:
            _wait_for_upload(remote, folder)

    folders_at_start = on_each(hosts, live_folders)
    if any(folders_at_start):
        run.report(Event("phase", f"Ending attempt {attempt}, which another machine started on these hosts"))
        on_each(hosts, end_on)


def _wait_for_upload(remote: Remote, folder: AttemptFolder) -> None:
    """Return when the uploader has exited, or has made no progress for a long time."""
    silence = heartbeat.Silence(longest_gap=10 * _PAUSE_SECONDS)
    while True:
        (state,), is_uploading = remote.peek([(folder.upload, 0)], -1, folder.upload_lock)
        if not is_uploading or silence.seconds(state) > store_timeout():
            return
        time.sleep(_PAUSE_SECONDS)
