"""What the controller decides from its hosts' statuses, and how it explains a failure."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podlaunch.runs.decide import HostObservation, decide
from podlaunch.runs.verdict import judge
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch_payload.agent.protocol import Ending, Status

endings = st.builds(Ending, st.sampled_from(["succeeded", "failed", "stopped"]), st.just("rank"), st.just(0))
statuses = st.builds(Status, ending=st.none(), ended=st.just(False)) | st.builds(
    Status, ending=endings, ended=st.booleans()
)
sights = st.lists(
    st.fixed_dictionaries({"status": st.none() | statuses, "agent_alive": st.booleans(), "was_started": st.booleans()})
    | st.fixed_dictionaries({"unreachable": st.just("no"), "unreachable_seconds": st.sampled_from([1, 1e6])}),
    min_size=1,
    max_size=3,
).map(lambda hosts: [HostObservation(worker, **fields) for worker, fields in enumerate(hosts)])


@given(sights, st.booleans())
def test_a_decision_starts_ends_or_finishes_an_attempt_only_when_it_may(sights, stop):
    decision = decide(sights, stop)
    assert not (decision.start and (decision.end or decision.finish or stop))
    assert not any(sights[worker].was_started or sights[worker].status for worker in decision.start)
    if not stop and not any(sight.has_given_up for sight in sights):
        assert not decision.end
        assert not (decision.finish and any(sight.unreachable for sight in sights))
    if decision.finish:
        assert not any(sight.agent_alive or (sight.status and not sight.status.ended) for sight in sights)
        assert not all(sight.unreachable for sight in sights)


@pytest.mark.parametrize(
    ("tail", "advice"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "lower per_device_train_batch_size"),
        ("OSError: You are trying to access a gated repo.", "secrets: [HF_TOKEN]"),
        ("OSError: [Errno 28] No space left on device", "under /mnt/nvme"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "launch ssh-all --stack s -- nvidia-smi"),
        ("warning: out of memory, retrying\nModuleNotFoundError: No module named 'x'", "`requirements`"),
    ],
)
def test_well_known_failures_get_their_next_step(tail, advice):
    cluster = Cluster("s", "adopted", "", [Host("h", "i", Route("h", 22, "u"), scratch="/mnt/nvme")], "gpu")
    status = Status(ending=Ending("failed", "rank", 0, rank=0, exit_code=1, tail=tail), ended=True)
    assert advice in judge([HostObservation(0, status)], cluster, False).message.splitlines()[-1]


def test_a_failure_that_looks_like_an_echo_is_still_a_failure_when_nobody_asked_to_stop():
    cluster = Cluster("s", "adopted", "", [Host(name, name, Route(name, 22, "u")) for name in "ab"])
    failed = Ending("failed", "rank", 1, rank=0, exit_code=1, tail="[gloo] Connection reset by peer")
    sights = [
        HostObservation(0, Status(ending=failed)),
        HostObservation(1, Status(ending=Ending("stopped", "request", 2))),
    ]
    assert [judge(sights, cluster, asked).state for asked in (False, True)] == ["failed", "stopped"]


def test_a_reset_download_is_no_echo_of_another_rank():
    cluster = Cluster("s", "adopted", "", [Host(name, name, Route(name, 22, "u")) for name in "ab"])
    tails = {2: "TimeoutError", 1: "ConnectionResetError: Connection reset by peer"}
    endings = [Ending("failed", "rank", time, rank=0, exit_code=1, tail=tail) for time, tail in tails.items()]
    sights = [HostObservation(worker, Status(ending=ending)) for worker, ending in enumerate(endings)]
    assert judge(sights, cluster, False).message.startswith("worker 1 (b)")


def test_a_stop_that_followed_a_failure_on_a_host_now_out_of_reach_is_no_stop_of_the_users():
    sights = [
        HostObservation(0, Status(ending=Ending("stopped", "request", 1), ended=True)),
        HostObservation(1, unreachable="no"),
    ]
    assert judge(sights, None, stop_requested=False).state == "stopped"
    assert judge(sights, None, stop_requested=False, saw_failure=True).blame == "fault"
