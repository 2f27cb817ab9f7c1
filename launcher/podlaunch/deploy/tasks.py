"""The payload's commands, run on a host in the job's environment: building ops, fetching the model, resharding."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from podlaunch.deploy import apt_setup
from podlaunch.deploy.output_progress import Relay
from podlaunch.engines.plan import Deployment
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import CallOptions, Remote
from podlaunch_payload.errors import LACKS_EXIT_CODE
from podlaunch_payload.helper import builds, commands


@dataclass(frozen=True)
class Tasks:
    job: Job
    deployment: Deployment
    private: dict[str, str]  # variables of this machine, secrets among them
    hidden: Sequence[str]  # values that are masked in what the commands print
    report: Report
    _from_host: dict[str, dict[str, str]] = field(default_factory=dict, init=False)  # by the host's name

    def run(
        self,
        remote: Remote,
        module: str,
        *words: str,
        failing: str,
        request: Any = None,
        timeout: float | None = None,
        env: dict[str, str] | None = None,
    ) -> str:
        """Runs a task, and returns the last line that it prints, which is JSON. Its other output is progress.

        `env` goes on top of all other variables.
        """

        def tell(event: Event) -> None:
            if not event.message.startswith(("{", "[", '"')):
                self.report(event)

        relay = Relay(remote.worker, tell, self.hidden)
        stdin = b"" if request is None else json.dumps(request).encode()
        options: commands.Options = {**self._place(remote, env), "timeout": timeout}
        done = remote.run(self._command(remote, module, words), stdin, on_output=relay, **options)
        tail = relay.tail()
        if done.timed_out:
            raise LaunchError(f"{remote.label} {failing}, since it took over {timeout:g} s:\n{tail.rstrip()}")
        if done.exit_code:
            raise LaunchError(f"{remote.label} {failing}:\n{tail.rstrip()}")
        return done.stdout.decode(errors="replace").strip().rpartition("\n")[2]

    def build_ops(self, remote: Remote, ops: list[str], build_id: str) -> None:
        """Once for each build of the environment. What the host lacks for it is installed, or named.

        Without ops, it only sees to the compiler and Python's headers.
        """
        mark = remote.host.folders.ops(self.deployment.environment) / f"{'+'.join(ops) or 'compiler'}-{build_id}"
        for may_install in (True, False):
            relay = Relay(remote.worker, self._tell_build_step, self.hidden)
            command = self._command(remote, "ops", ops)
            code = remote.call_with(CallOptions(relay), builds.run_once, str(mark), command, self._place(remote))
            tail = relay.tail()
            if not code:
                return
            if code != LACKS_EXIT_CODE:
                raise LaunchError(f"{remote.label} could not build DeepSpeed's {', '.join(ops)}:\n{tail.rstrip()}")
            lack, _, packages = tail.strip().rpartition("\n")[2].strip().partition(": ")
            need = f"DeepSpeed needs for {', '.join(ops)}" if ops else "Triton needs for its kernels"
            problem = f"{remote.label} {lack}, which {need}."
            if not may_install:
                raise RefusedError(f"{problem} Install {packages} there.")
            try:
                apt_setup.ensure_apt(remote, packages.split(), self.report)
            except (LaunchError, RefusedError) as error:
                raise RefusedError(f"{problem}\n{error}") from None

    def _tell_build_step(self, event: Event) -> None:
        """Of ninja's lines, which are whole compiler commands, only the count is news."""
        if step := re.match(r"\[(\d+)/(\d+)\]", event.message):
            self.report(Event("detail", f"compiled {step[1]} of {step[2]}", event.worker))
        elif event.message.startswith("building"):
            self.report(event)

    def _command(self, remote: Remote, module: str, words: Sequence[str]) -> list[str]:
        return [str(self.deployment.python(remote.host)), "-P", "-m", f"podlaunch_payload.train.tasks.{module}", *words]

    def variables(self, remote: Remote) -> dict[str, str]:
        """Returns the variables that the job gets on this host, without those of its engine and its attempt."""
        given = self.private | self.deployment.job_variables(self.job, remote.cluster, remote.host)
        if remote.host.name not in self._from_host:
            self._from_host[remote.host.name] = self._ask_host(remote, given)
        return given | self._from_host[remote.host.name]

    def _ask_host(self, remote: Remote, given: dict[str, str]) -> dict[str, str]:
        python = self.deployment.python(remote.host)
        request = {"environment": str(python.parents[1]), "given": given, "hosts": len(remote.cluster.hosts)}
        command = [str(python), "-P", "-m", "podlaunch_payload.agent.hostenv"]
        done = remote.run(command, json.dumps(request).encode(), env=self.deployment.payload_variables(remote.host))
        if f"No module named {command[-1]}" in done.text:  # an earlier release sent this run's payload
            return {}
        if done.exit_code:
            raise LaunchError(f"{remote.label} could not start the job's Python:\n{done.text[-2000:]}")
        return dict(json.loads(done.stdout))

    def _place(self, remote: Remote, on_top: dict[str, str] | None = None) -> commands.Options:
        host, deployment = remote.host, self.deployment
        env = self.variables(remote) | deployment.payload_variables(host)
        env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
        # Most tasks run on one host alone, which would wait for ever for the rest of its pod.
        env |= {"USE_TORCH_XLA": "0", "JAX_PLATFORMS": "cpu"}
        return {"env": env | (on_top or {}), "path_first": str(deployment.python(host).parent)}
