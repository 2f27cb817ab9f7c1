"""Installs a job's environment on the stack's real hosts, and checks their devices with it."""

from podlaunch import engines
from podlaunch.checklist import Check
from podlaunch.deploy import apt_setup, bundles, locks
from podlaunch.deploy.builds.building import Installer
from podlaunch.deploy.environment_request import EnvironmentRequest
from podlaunch.deploy.environments import Builder, Pinned
from podlaunch.deploy.tasks import Tasks
from podlaunch.doctor import collective
from podlaunch.engines import allreduce
from podlaunch.engines.plan import Deployment
from podlaunch.progress import Event, Report, ignore
from podlaunch.runs.storage import inputs
from podlaunch.spec.job import Job
from podlaunch.ssh.remote import Remote, on_each
from podlaunch_payload.helper import filesystem


def install(job: Job, environment: EnvironmentRequest, hosts: list[Remote], report: Report) -> Pinned:
    """Install what a run would install, so that a run after the rehearsal can reuse it."""
    on_each(hosts, lambda remote: remote.call(filesystem.make_private_folder, path=str(remote.host.folders.root)))
    if job.apt:
        report(Event("phase", "Checking system packages"))
        on_each(hosts, lambda remote: apt_setup.ensure_apt(remote, job.apt, report))
    builder = Builder(hosts, report)
    if "environment" in job.stage:
        builder.supply = inputs.wheels_over_ssh(hosts, report)
    return Installer(builder, hosts, job.env, report).install(builder.choose(environment))


def all_reduce(job: Job, pinned: Pinned, hosts: list[Remote], report: Report) -> list[Check]:
    """Run an all-reduce between the devices, with the library and the variables that the job trains with."""
    packages = {pin.name.replace("-", "_") for pin in locks.parse(pinned.lock)}
    library = next((name for name in engines.find(job.engine).libraries if name in packages), None)
    if library is None:
        return [Check(collective.NAME, "skipped", "the job's environment has neither torch nor JAX")]
    if allreduce.is_off(job.env):
        return [Check(collective.NAME, "skipped", f"the job sets {allreduce.FLOOR_VARIABLE} to off")]
    report(Event("phase", "Timing an all-reduce between the devices"))
    payload = bundles.of_payload().digest
    deployment = Deployment(pinned.name, "", payload, pinned.variables, python_version=pinned.python)
    return collective.measure(hosts, Tasks.with_secrets(job, deployment, hosts[0].cluster, ignore), library)
