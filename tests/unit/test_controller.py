"""When a run is restarted, what is known of a lost host, what a run may spend, and keeping the laptop awake."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podlaunch.provision import spot
from podlaunch.runs import limits
from podlaunch.runs.controller import prevent_sleep, restarts
from podlaunch.runs.controller.lost_hosts import AbsentHosts
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.record import Attempt, Progress
from podlaunch.runs.verdict import Verdict
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch_payload import records
from podlaunch_payload.agent.protocol import Ending, Status
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from support.waiting import is_alive, wait_for

FREE = ("preemption", "maintenance")


@given(
    st.lists(st.tuples(st.sampled_from(["job", "fault", *FREE]), st.booleans()), min_size=1, max_size=30),
    st.integers(0, 4),
)
def test_restarts_are_bounded_and_preemptions_and_maintenance_are_free(fates, allowed):
    attempts = []
    for number, (blame, has_committed) in enumerate(fates):
        verdict = Verdict("failed", 1, "", blame, "KeyError" * (blame == "job"))
        attempts.append(Attempt(number + 1, restarts=number, verdict=verdict, has_committed=has_committed))
        charged = sum(past not in FREE for past, _ in fates[: number + 1])
        is_repeat = blame == "job" and not has_committed and number and fates[number - 1][0] == "job"
        is_fruitless = number >= 9 and not any(committed for _, committed in fates[number - 9 : number + 1])
        expected = not is_fruitless if blame in FREE else charged <= allowed and not is_repeat
        assert restarts.choose(attempts, allowed, is_spot=True).restart == expected
        if not expected:
            break


def test_an_outcome_is_read_also_for_a_host_that_is_missed_after_the_provider_was_asked(tmp_path, monkeypatch):
    store, done = FolderStore(tmp_path), Status(ending=Ending("succeeded", "finished", 1), ended=True)
    for worker in (0, 1):
        store.write(commits.outcome_key(1, worker), records.encode(done))
    monkeypatch.setattr(spot, "describe_loss", lambda _: "the node no longer exists")
    absent = AbsentHosts(SimpleNamespace(store=store), 1, None)
    absent.review([HostObservation(0, unreachable="no"), HostObservation(1, Status(), True)], wait=True)
    sights = absent.review([HostObservation(0, unreachable="no"), HostObservation(1, unreachable="no")])
    assert [(sight.status, sight.loss) for sight in sights] == [(done, "")] * 2


def test_money_spent_at_another_price_counts_as_it_was_paid():
    job, cluster = Job(limits={"max_cost": 100, "max_hours": 30}), Cluster("s", "ec2", "", price_per_hour=10)
    attempts = [Attempt(1, seconds=10 * 3600), Attempt(2, seconds=3600, price_per_hour=40)]
    assert limits.seconds_left(job, cluster, Progress(attempts=attempts)) == 6 * 3600


@pytest.mark.slow
def test_this_machine_is_kept_awake_for_just_as_long_as_asked(tmp_path, monkeypatch):
    for name in ("systemd-inhibit", "caffeinate"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/pid'\nread -r _\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with prevent_sleep.kept_awake():
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        assert is_alive(pid)
    assert not is_alive(pid)
