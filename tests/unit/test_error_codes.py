"""Advice follows a failure's code, whatever its message says."""

import dataclasses
import json
import struct

import pytest

from podlaunch import errors
from podlaunch.errors import Code
from podlaunch.providers.failures import classify
from podlaunch.runs import billing
from podlaunch.runs.decide import HostObservation
from podlaunch.runs.verdict import ADVICE_PREFIX, judge
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch_payload import records
from podlaunch_payload.agent.modelcheck import ModelError, check_model
from podlaunch_payload.agent.protocol import Ending, Status
from podlaunch_payload.helper import devices
from podlaunch_payload.train import tpu_lock

CLUSTER = Cluster("s", "adopted", "", [Host("h", "i", Route("h", 22, "u"))])
# Each as an agent without codes words it.
FAILURES = [
    (Code.WEIGHTS_NOT_FINITE, "model", "the saved model is unsound: w holds NaN or infinite values", "diverged"),
    (Code.WEIGHTS_EMPTY, "model", "the saved model is unsound: it holds no weights", "stage3_gather"),
    (Code.WEIGHTS_EMPTY, "model", "the saved model is unsound: w is empty (shape [0])", "stage3_gather"),
    (Code.PEER_UNREACHABLE, "silence", "worker 1 was never heard from 10.0.0.2, UDP port 1", "Open all traffic"),
    (Code.NO_PROGRESS, "stall", "no host has shown output, a step or a checkpoint for 9 s", "stall_seconds"),
]


def advice_for(ending):
    """Return the advice for an ending, after it has been through its stored form."""
    status = records.decode(Status, records.encode(Status(ending=ending, ended=True)), "the test")
    return judge([HostObservation(0, status)], CLUSTER, False).message.partition(ADVICE_PREFIX)[2]


def test_the_three_roots_share_a_base():
    for root in (errors.InputError, errors.LaunchError, errors.StoreError):
        assert isinstance(root("why"), errors.PodlaunchError)
        assert str(root("why")) == "why"


@pytest.mark.parametrize(("code", "cause", "message", "advice"), FAILURES)
def test_a_reworded_message_keeps_its_advice(code, cause, message, advice):
    reworded = Ending("failed", cause, 0, "quite other words", code=code)
    assert advice in advice_for(reworded)
    assert advice_for(dataclasses.replace(reworded, code="")) == ""


@pytest.mark.parametrize(("code", "cause", "message", "advice"), FAILURES)
def test_an_earlier_releases_agent_gets_the_same_advice(code, cause, message, advice):
    assert advice in advice_for(Ending("failed", cause, 0, message))


def test_a_code_of_a_later_release_gives_no_advice():
    assert advice_for(Ending("failed", "agent", 0, "something new", code="not_known_yet")) == ""


def test_a_frozen_agent_has_its_advice():
    verdict = judge([HostObservation(0, Status(), froze_in_mid_job=True)], CLUSTER, False)
    assert verdict.code == Code.AGENT_FROZEN and "SIGSTOP" in verdict.message


@pytest.mark.parametrize(
    ("shape", "data", "code"), [([1], b"\xff" * 4, Code.WEIGHTS_NOT_FINITE), ([0], b"", Code.WEIGHTS_EMPTY)]
)
def test_the_check_of_a_model_gives_a_code(tmp_path, shape, data, code):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + data)
    with pytest.raises(ModelError) as raised:
        check_model(tmp_path, {})
    assert raised.value.code == code


def test_a_code_reaches_the_verdict_through_a_jobs_output(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "tpu_holders", lambda _: [1])
    with pytest.raises(errors.InputError) as raised:
        tpu_lock.claim(tmp_path / "lock")
    last_word = str(raised.value).split()[-1]
    ending = Ending("failed", "engine", 0, "it exited", exit_code=2, tail=f"error: quite other words {last_word}")
    assert "keeps the device busy" in advice_for(ending)


@pytest.mark.parametrize("code", [Code.NODE_PREEMPTED, Code.QUEUE_TIMEOUT])
def test_a_code_comes_through_pulumis_output(code):
    assert classify(f"error: quite other words {code.tag}").cause == "capacity"


def test_a_billing_notice_is_taken_out_whatever_its_words():
    assert billing.without_notice("it failed\nquite other words", "quite other words", "s") == "it failed"
    of_an_earlier_release = "it failed\nStack s is still up. `launch down --stack s` ends it."
    assert billing.without_notice(of_an_earlier_release, "", "s") == "it failed"
