"""Messages between processes whose two ends cannot share a type, or may come from different releases."""

import dataclasses
import json
import math
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from podlaunch.provision.selfcheck import Answer
from podlaunch_payload.agent import __main__ as agent
from podlaunch_payload.agent import hostenv, protocol, watchdog_note
from podlaunch_payload.train.tasks import messages
from podlaunch_stacks.scripts import selfcheck, watchdog

# Live attempts and running watchdogs of earlier releases read or write exactly these.
KEYS = {
    messages.CollectiveRequest: "library kind bytes address ranks slots first_rank",
    messages.CollectiveReply: "ranks efa_cards",
    messages.RankTimes: "computing seconds is_right",
    messages.ExportRequest: "model base revision merged destination access trust_remote_code",
    messages.ExportReply: "files bytes",
    messages.FetchReply: "folder revision bytes",
    messages.GenerateRequest: "model base revision four_bit trust_remote_code questions max_new_tokens",
    hostenv.Request: "environment given hosts",
    watchdog_note.StackNote: "own hosts idle_minutes",
    watchdog_note.AttemptNote: "format phase afterwards began deadline moved progress lock revive env",
}


@pytest.mark.parametrize("kind", KEYS, ids=lambda kind: kind.__name__)
def test_a_message_keeps_its_keys(kind):
    assert set(get_type_hints(kind)) == set(KEYS[kind].split())


@pytest.mark.parametrize(
    ("fetch", "arguments"),
    [
        (messages.FetchRequest("org/model"), ["org/model"]),
        (messages.FetchRequest("org/model", "main", config_only=True), ["--resolve", "org/model", "main"]),
        (messages.FetchRequest("org/model", with_weights=False), ["--no-weights", "org/model"]),
    ],
)
def test_the_fetch_task_keeps_its_command_line(fetch, arguments):
    assert fetch.arguments() == arguments and messages.FetchRequest.parse(arguments) == fetch


def test_the_ops_task_keeps_its_last_line():
    missing = messages.MissingPackages("lacks OpenMP and libaio", ["libomp-dev", "libaio-dev"])
    line = "lacks OpenMP and libaio: libomp-dev libaio-dev"
    assert missing.line() == line and messages.MissingPackages.parse(f"  {line}\n") == missing


def test_the_tasks_keep_the_words_by_which_their_progress_is_recognised():
    assert (messages.BUILDING_PREFIX, messages.FETCHED_SO_FAR) == ("building ", " GB so far, ")


def test_the_agent_has_each_action_that_the_launcher_may_send():
    assert set(agent.ACTIONS) == set(get_args(protocol.Action)) == {"start", "stop", "end", "kill", "crash", "upload"}


def test_the_watchdog_names_every_key_of_the_notes():
    source = Path(watchdog.__file__).read_text()
    keys = {*get_type_hints(watchdog_note.StackNote), *get_type_hints(watchdog_note.AttemptNote)} - {"format"}
    assert [key for key in keys if f'"{key}"' not in source] == []


@pytest.mark.parametrize("afterwards", get_args(watchdog_note.Afterwards))
def test_the_watchdog_understands_what_to_do_after_a_run(afterwards, tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "ROOT", str(tmp_path))
    monkeypatch.setattr(watchdog, "NOTES", tmp_path)
    (tmp_path / "0.run").write_text(json.dumps(watchdog_note.RunNote(phase="done", afterwards=afterwards)))
    seconds = {"end": watchdog.DEFAULTS["after_run"], "after a grace": watchdog.DEFAULTS["grace"], "stay": math.inf}
    assert watchdog.Host(watchdog.DEFAULTS).report().patience == seconds[afterwards]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (None, Answer(True, "fine")),
        (selfcheck.CheckError("not yet", True), Answer(False, "not yet", may_pass=True)),
        (OSError("broken"), Answer(False, "OSError: broken")),
    ],
)
def test_a_selfcheck_replies_with_the_fields_of_the_launchers_answer(error, expected, monkeypatch):
    def check():
        if error:
            raise error
        return "fine"

    monkeypatch.setitem(selfcheck.CHECKS, "made-up", check)
    assert selfcheck.answer("made-up", {}) == dataclasses.asdict(expected)
