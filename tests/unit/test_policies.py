"""When a run is restarted, when hosts end themselves, and what keeps disks and laptops going."""

import math
import shutil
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
from podlaunch.runs.verdict import Verdict, judge
from podlaunch.spec.cluster import Cluster
from podlaunch.spec.job import Job
from podlaunch_payload import records
from podlaunch_payload.agent.layout import AttemptFolder, checkpoints_in
from podlaunch_payload.agent.protocol import Ending, Status
from podlaunch_payload.agent.sealing import Sealer
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_stacks.scripts.watchdog import DEFAULTS, Report, reason_to_end
from support.waiting import is_alive, wait_for

GRACE, IDLE = DEFAULTS["grace"], 600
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


@pytest.mark.parametrize(
    ("own", "peers", "ends"),
    [
        (Report(IDLE + 1), [], True),
        (Report(IDLE + 1), [(Report(0), 1)], False),
        (Report(IDLE + 1), [(Report(IDLE + 1), GRACE - 1)], False),
        (Report(IDLE + 1), [(None, GRACE - 1)], False),
        (Report(IDLE + 1), [(Report(0), GRACE + 1)], True),
        (Report(IDLE + 1), [(Report(IDLE + 1, is_ending=True), 100)], True),
        (Report(200), [(Report(200, patience=120), 1)], True),
        (Report(IDLE + 1, is_waiting=True), [(Report(IDLE + 1), 1)], False),
        (Report(GRACE + 1, is_waiting=True), [(None, GRACE + 1)], True),
        (Report(0, overdue=GRACE - 1), [], False),
        (Report(0, overdue=GRACE + 1), [(Report(0), 1)], True),
        (Report(0, overdue=GRACE + 1), [(Report(0, unmoved=5), 1)], False),
    ],
)
def test_when_hosts_end_themselves(own, peers, ends):
    assert bool(reason_to_end(own, peers, IDLE, DEFAULTS)) == ends


seconds = st.sampled_from([0, 100, IDLE + 1, GRACE + 1])
reports = st.builds(
    Report, seconds, st.booleans(), st.sampled_from([120, math.inf]), st.just(0), seconds, st.just(False)
)


@given(reports, st.lists(st.tuples(reports, seconds), max_size=3), st.sampled_from([0, IDLE]))
def test_within_its_limit_no_stack_ends_while_a_host_may_be_busy(own, peers, idle):
    if reason_to_end(own, peers, idle, DEFAULTS):
        assert own.quiet and all(silent > GRACE or (silent == 0 and report.quiet) for report, silent in peers)
        assert idle or any(report.patience == 120 for report in (own, *(report for report, _ in peers)))


def test_an_outcome_is_read_also_for_a_host_that_is_missed_after_the_provider_was_asked(tmp_path, monkeypatch):
    store, done = FolderStore(tmp_path), Status(ending=Ending("succeeded", "finished", 1), ended=True)
    for worker in (0, 1):
        store.write(commits.outcome_key(1, worker), records.encode(done))
    monkeypatch.setattr(spot, "describe_loss", lambda _: "the node no longer exists")
    absent = AbsentHosts(SimpleNamespace(store=store), 1, None)
    absent.review([HostObservation(0, unreachable="no"), HostObservation(1, Status(), True)], wait=True)
    sights = absent.review([HostObservation(0, unreachable="no"), HostObservation(1, unreachable="no")])
    assert [(sight.status, sight.loss) for sight in sights] == [(done, "")] * 2


def test_a_stop_that_followed_a_failure_on_a_host_now_out_of_reach_is_no_stop_of_the_users():
    sights = [
        HostObservation(0, Status(ending=Ending("stopped", "request", 1), ended=True)),
        HostObservation(1, unreachable="no"),
    ]
    assert judge(sights, None, stop_requested=False).state == "stopped"
    assert judge(sights, None, stop_requested=False, saw_failure=True).blame == "fault"


def test_a_scripts_older_checkpoints_give_way_only_when_the_disk_runs_short(tmp_path, monkeypatch):
    folder, warnings = AttemptFolder(tmp_path), []
    sealer = Sealer(folder, SimpleNamespace(worker=0, peers=[None], keep_first=0), warnings.append)

    def save(step, free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        (checkpoint := folder.output / f"checkpoint-{step}").mkdir(parents=True)
        (checkpoint / "weights").write_bytes(bytes(100))
        (checkpoint / ".done").touch()
        sealer.sweep()
        return sorted(checkpoints_in(folder.output))

    assert [save(step, free=200) for step in (1, 2, 3)][-1] == [1, 2, 3]
    assert save(4, free=199) == [3, 4] and not warnings
    assert save(5, free=99) == [4, 5] and f"{tmp_path} has no room for another" in warnings[0]


def test_this_machine_is_kept_awake_for_just_as_long_as_asked(tmp_path, monkeypatch):
    for name in ("systemd-inhibit", "caffeinate"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho $$ > '{tmp_path}/pid'\nread -r _\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with prevent_sleep.kept_awake():
        pid = wait_for(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        assert is_alive(pid)
    assert not is_alive(pid)


def test_money_spent_at_another_price_counts_as_it_was_paid():
    job, cluster = Job(limits={"max_cost": 100, "max_hours": 30}), Cluster("s", "ec2", "", price_per_hour=10)
    attempts = [Attempt(1, seconds=10 * 3600), Attempt(2, seconds=3600, price_per_hour=40)]
    assert limits.seconds_left(job, cluster, Progress(attempts=attempts)) == 6 * 3600
