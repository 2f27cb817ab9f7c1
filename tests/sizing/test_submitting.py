"""The order of the steps of submitting, and fitting a job again to the hosts that were made. No host is started."""

import contextlib
import dataclasses
from types import SimpleNamespace

import pytest

from podlaunch import api
from podlaunch.provision import bringup, bucket, stacks, takedown
from podlaunch.runs import controller_process, version_checks
from podlaunch.runs.definition import Definition
from podlaunch.runs.submit import checking, data_checks, new_run, traffic
from podlaunch.runs.submit.stack_up import StackUp
from support.models import LLAMA_70B, write_job


@pytest.fixture
def steps(here, monkeypatch):
    """Replace each step that would reach a cloud or a host, and return the names of those that were called."""
    (here / "job.py").write_text("")
    (here / "launch.yaml").write_text("script: job.py\nengine: plain\n")
    called = []

    def step(name, result=None):
        def call(*_, **__):
            called.append(name)
            return result

        return call

    proposal = bringup.Proposal("p4d", "", [], None, [], [], [])
    update = SimpleNamespace(proposal=proposal, apply=step("bring up"))
    monkeypatch.setattr(StackUp, "must_bring_up", lambda _: True)
    monkeypatch.setattr(StackUp, "require_guards", step("guards"))
    monkeypatch.setattr(bringup, "preview", step("preview", contextlib.nullcontext(update)))
    monkeypatch.setattr(bucket, "make", lambda *_: ("", ""))
    monkeypatch.setattr(traffic, "warn_of_saves", lambda *_: None)
    monkeypatch.setattr(data_checks, "check_with_tokenizer", step("data"))
    monkeypatch.setattr(new_run, "upload_inputs", step("upload"))
    monkeypatch.setattr(new_run, "reserve_stack", lambda _, cluster, __: contextlib.nullcontext(cluster))
    monkeypatch.setattr(controller_process, "ensure_controller", step("start"))
    monkeypatch.setattr(takedown, "take_down", step("take down"))
    return called


def submit(confirm, **options):
    request = new_run.RunRequest(None, "p4d", None, (), None)
    return new_run.submit(request, new_run.StartOptions(confirm=confirm, **options), lambda _: None, None)


def refuse(*_):
    raise api.RefusedError("no")


def test_data_is_checked_before_the_price_is_shown_and_uploaded_before_hosts_bill(steps):
    submit(lambda _: steps.append("confirm"))
    assert steps == ["data", "preview", "confirm", "upload", "bring up", "guards", "upload", "start"]


def test_nothing_is_made_if_the_price_is_declined(steps):
    with pytest.raises(api.RefusedError):
        submit(refuse, down_after=True)
    assert steps == ["data", "preview"]


@pytest.mark.parametrize("down_after", [False, True])
def test_hosts_made_for_a_run_that_cannot_start_go_with_down(steps, monkeypatch, down_after):
    monkeypatch.setattr(new_run, "record_run", refuse)
    with pytest.raises(api.RefusedError):
        submit(lambda _: None, down_after=down_after)
    assert "bring up" in steps and "start" not in steps
    assert ("take down" in steps) == down_after


def test_the_job_that_was_confirmed_runs_with_the_code_that_is_there_once_hosts_are_up(steps, here):
    def edit(_):
        (here / "launch.yaml").write_text("not a job")
        (here / "added.py").write_text("")

    definition = Definition.load(submit(edit).folder)
    assert definition.job.script == "job.py"
    assert "added.py" in [entry.path for entry in definition.code.entries]


def test_a_refit_sizes_the_job_for_the_hosts_that_were_made(here):
    write_job(here, LLAMA_70B, max_length=8192, per_device_train_batch_size=1)
    checked = checking.check(None, "p4d-x2", None, [])
    planned = stacks.describe("p4d-x2")
    refitted = checking.refit(checked, dataclasses.replace(planned, hosts=planned.hosts[:1]))
    assert len(refitted.cluster.hosts) == len(refitted.plans) == 1
    assert refitted.sized.plan.memory != checked.sized.plan.memory
    assert checking.refit(checked, planned).job == checked.job


@pytest.mark.slow
def test_a_rehearsal_on_hosts_refuses_a_broken_version_before_hosts_bill(steps, monkeypatch):
    def refuse_version(*_):
        raise api.InputError("`train` cannot run with transformers 4.46.3")

    monkeypatch.setattr(version_checks, "check", refuse_version)
    with pytest.raises(api.InputError, match="cannot run with transformers"):
        api.rehearse_on_hosts(None, "p4d", confirm=lambda _: steps.append("confirm"))
    assert steps == []
