"""Runs the payload's tasks on a host, in the job's environment: building ops, fetching the model, resharding."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from podlaunch.deploy import apt_setup
from podlaunch.deploy.output_progress import Relay
from podlaunch.deploy.variables import confidential, passed_on, secret_values
from podlaunch.engines.plan import Deployment
from podlaunch.errors import LaunchError, RefusedError
from podlaunch.progress import Event, Report
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import CallOptions, Remote
from podlaunch_payload.agent import hostenv
from podlaunch_payload.errors import MISSING_PACKAGES_EXIT_CODE
from podlaunch_payload.helper import builds, commands
from podlaunch_payload.train.tasks import messages

_FETCH_PROGRESS = rf"[\d.]+{re.escape(messages.FETCHED_SO_FAR)}"


@dataclass(frozen=True)
class Tasks:
    """Runs the tasks of one job's deployment."""

    job: Job
    deployment: Deployment
    private: dict[str, str]  # variables of this machine, secrets among them
    hidden: Sequence[str]  # values that are masked in what the commands print
    report: Report
    _from_host: dict[str, dict[str, str]] = field(default_factory=dict, init=False)  # by the host's name

    @staticmethod
    def with_secrets(job: Job, deployment: Deployment, cluster: Cluster, report: Report) -> "Tasks":
        """Return tasks that get the job's secrets and this machine's variables, and mask the confidential ones."""
        private = passed_on(cluster) | secret_values(job.secrets)
        return Tasks(job, deployment, private, [private[name] for name in confidential(private, job.secrets)], report)

    def call(
        self,
        remote: Remote,
        task: messages.Task[messages.Request, messages.Reply],
        request: messages.Request,
        failing: str,
        timeout: float | None = None,
        env: dict[str, str] | None = None,
    ) -> messages.Reply:
        """Send a request to a task, and return its reply. The other arguments are as for `run`."""
        stdin = json.dumps(request).encode()
        last_line = self.run(remote, task.module, failing=failing, stdin=stdin, timeout=timeout, env=env)
        return cast(messages.Reply, json.loads(last_line))

    def fetch_model(self, remote: Remote, request: messages.FetchRequest) -> messages.FetchReply:
        """Download a model from the Hub into the host's cache."""
        last_line = self.run(remote, "fetch", *request.arguments(), failing="could not get the model")
        return cast(messages.FetchReply, json.loads(last_line))

    def run(
        self,
        remote: Remote,
        module: str,
        *arguments: str,
        failing: str,
        stdin: bytes = b"",
        timeout: float | None = None,
        env: dict[str, str] | None = None,
    ) -> str:
        """Run a task, report its output as progress, and return the last line of its standard output.

        `failing` follows the host's name in the error if the task fails. `env` overrides all other variables.
        """

        def report_unless_json(event: Event) -> None:
            if not event.message.startswith(("{", "[", '"')) and event.message != "null":
                self.report(event)

        relay = Relay(remote.worker, report_unless_json, self.hidden, routine=_FETCH_PROGRESS)
        options: commands.Options = {**self._options(remote, env), "timeout": timeout}
        done = remote.run(self._command(remote, module, arguments), stdin, on_output=relay, **options)
        tail = relay.tail()
        if done.timed_out:
            raise LaunchError(f"{remote.label} {failing}, since it took over {timeout:g} s:\n{tail.rstrip()}")
        if done.exit_code:
            raise LaunchError(f"{remote.label} {failing}:\n{tail.rstrip()}")
        return done.stdout.decode(errors="replace").strip().rpartition("\n")[2]

    def build_ops(self, remote: Remote, ops: list[str], build_id: str) -> None:
        """Compile DeepSpeed's ops, once for each build of the environment.

        Missing system packages are installed if possible, and otherwise named in the error. Without ops, this only
        makes sure that the host has a compiler and Python's headers.
        """
        mark = remote.host.folders.ops(self.deployment.environment) / f"{'+'.join(ops) or 'compiler'}-{build_id}"
        for may_install in (True, False):
            relay = Relay(remote.worker, self._report_build_step, self.hidden)
            command = self._command(remote, "ops", ops)
            code = remote.call_with(CallOptions(relay), builds.run_once, str(mark), command, self._options(remote))
            tail = relay.tail()
            if not code:
                return
            if code != MISSING_PACKAGES_EXIT_CODE:
                raise LaunchError(f"{remote.label} could not build DeepSpeed's {', '.join(ops)}:\n{tail.rstrip()}")
            missing = messages.MissingPackages.parse(tail.strip().rpartition("\n")[2])
            need = f"DeepSpeed needs for {', '.join(ops)}" if ops else "Triton needs for its kernels"
            problem = f"{remote.label} {missing.problem}, which {need}."
            if not may_install:
                raise RefusedError(f"{problem} Install {' '.join(missing.packages)} there.")
            try:
                apt_setup.ensure_apt(remote, missing.packages, self.report)
            except (LaunchError, RefusedError) as error:
                raise RefusedError(f"{problem}\n{error}") from None

    def _report_build_step(self, event: Event) -> None:
        """Report a line of the build. Of ninja's lines, which are whole compiler commands, report only the count."""
        if step := re.match(r"\[(\d+)/(\d+)\]", event.message):
            self.report(Event("detail", f"compiled {step[1]} of {step[2]}", event.worker, is_transient=True))
        elif event.message.startswith(messages.BUILDING_PREFIX):
            self.report(event)

    def _command(self, remote: Remote, module: str, arguments: Sequence[str]) -> list[str]:
        python = str(self.deployment.python(remote.host))
        return [python, "-P", "-m", f"podlaunch_payload.train.tasks.{module}", *arguments]

    def variables(self, remote: Remote) -> dict[str, str]:
        """Return the variables that the job gets on this host, without those of its engine and its attempt."""
        given = self.private | self.deployment.job_variables(self.job, remote.cluster, remote.host)
        if remote.host.name not in self._from_host:
            self._from_host[remote.host.name] = self._ask_host(remote, given)
        return given | self._from_host[remote.host.name]

    def _ask_host(self, remote: Remote, given: dict[str, str]) -> dict[str, str]:
        """Return the variables that depend on what the host has."""
        python = self.deployment.python(remote.host)
        request = hostenv.Request(environment=str(python.parents[1]), given=given, hosts=len(remote.cluster.hosts))
        command = [str(python), "-P", "-m", "podlaunch_payload.agent.hostenv"]
        done = remote.run(command, json.dumps(request).encode(), env=self.deployment.payload_variables(remote.host))
        if f"No module named {command[-1]}" in done.text:  # an earlier release sent this run's payload
            return {}
        if done.exit_code:
            raise LaunchError(f"{remote.label} could not start the job's Python:\n{done.text[-2000:]}")
        return dict(json.loads(done.stdout))

    def _options(self, remote: Remote, overrides: dict[str, str] | None = None) -> commands.Options:
        host, deployment = remote.host, self.deployment
        env = self.variables(remote) | deployment.payload_variables(host)
        env |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
        # Most tasks run on one host alone, which would wait for ever for the rest of its pod.
        env |= {"USE_TORCH_XLA": "0", "JAX_PLATFORMS": "cpu"}
        return {"env": env | (overrides or {}), "path_first": str(deployment.python(host).parent)}
