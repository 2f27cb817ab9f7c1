"""The pure parts, mostly by property."""

import contextlib
import hashlib
import io
import itertools
import json
import math
import random
import struct
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podlaunch.checkpoints import result_folders
from podlaunch.checkpoints.next_step import SealedSteps, choose_step
from podlaunch.provision import adopted
from podlaunch.runs.decide import HostObservation, decide
from podlaunch.runs.verdict import judge
from podlaunch.spec.cluster import Cluster, Host, Route
from podlaunch.spec.hostfile import Destination, HostLine
from podlaunch.ssh.transfer import Sources
from podlaunch_payload import records
from podlaunch_payload.agent.joblog import BarThinner
from podlaunch_payload.agent.masking import Masker
from podlaunch_payload.agent.modelcheck import ModelError, check_model
from podlaunch_payload.agent.protocol import Ending, Status
from podlaunch_payload.helper import devices, facts, files, receiving
from podlaunch_payload.helper.frames import CHUNK, Frame, FrameReader, Kind
from podlaunch_payload.store import commits
from podlaunch_payload.store.base import FolderStore
from podlaunch_payload.store.commits import Claim, Manifest, StepId


def pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges) if end > start]


cuts = st.lists(st.integers(0, 999), max_size=12)


@given(st.lists(st.tuples(st.text(max_size=20), st.binary(max_size=40))), cuts)
def test_frames_survive_noise_between_them_and_any_split(messages, cuts):
    frames = [Frame(Kind.DATA, call, body) for call, (_, body) in enumerate(messages)]
    wire = b"".join(noise.encode() + frame.encode() for (noise, _), frame in zip(messages, frames, strict=True))
    incoming = iter(pieces(wire, cuts))
    reader = FrameReader(lambda _: next(incoming, b""))
    assert [reader.read() for _ in frames] == frames


def test_noise_inside_a_frame_is_an_error_and_never_data():
    wire = Frame(Kind.DATA, 1, b"0123456789").encode()
    with pytest.raises(ConnectionError, match="something else"):
        FrameReader(io.BytesIO(wire[:-4] + b"noise" + wire[-4:]).read).read()


@given(st.lists(st.text("abc", min_size=2, max_size=6), min_size=1, max_size=3), st.text("abc \n", max_size=60), cuts)
def test_masking_a_stream_equals_masking_it_whole(secrets, text, cuts):
    masker = Masker(secrets)
    masked = b"".join(map(masker.feed, pieces(text.encode(), cuts))) + masker.flush()
    assert masked.decode() == Masker(secrets).mask(text)
    assert not any(secret.encode() in masked for secret in secrets)


def test_a_secret_is_masked_in_its_common_spellings():
    secret = 'first-line/"quoted"\nsecond-line'
    shown = Masker([secret]).mask(f"{secret!r} {json.dumps(secret)} second-line")
    assert shown == "'***' \"***\" ***"


@given(st.lists(st.text("ab ", max_size=8)), st.sampled_from(["\n", "\r\n"]), cuts)
def test_thinning_leaves_ordinary_lines_alone(lines, ending, cuts):
    thinner = BarThinner()
    thinned = b"".join(map(thinner.feed, pieces("".join(line + ending for line in lines).encode(), cuts)))
    assert thinned.decode().splitlines() == lines


@settings(max_examples=40)
@given(st.lists(st.sampled_from([0, 1, 700, CHUNK // 2, CHUNK, CHUNK + 1, 2 * CHUNK + 5]), max_size=6), st.booleans())
def test_files_that_share_frames_come_apart_again(sizes, is_upload):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "source")).mkdir()
        for index, size in enumerate(sizes):
            (source / str(index)).write_bytes(random.Random(index).randbytes(size))
        entries, target = files.describe(source), Path(folder, "target")
        offsets = receiving.resume_offsets(target, entries)
        if is_upload:
            blocks = list(Sources({entry: source / entry.path for entry in entries}).blocks(entries, offsets))
        else:
            blocks = list(
                files.packed(b for each in entries for b in files.read_range(source / each.path, 0, each.size))
            )
        assert all(0 < len(block) <= CHUNK for block in blocks)
        target.mkdir()
        receiving.receive_all(target, entries, offsets, iter(blocks))
        assert files.describe(target) == entries


def test_a_file_that_fails_its_hash_never_gets_its_name(tmp_path):
    with pytest.raises(files.MismatchError):
        receiving.receive(tmp_path, files.Entry("f", 3, "0" * 64), 0, iter([b"abc"]))
    with pytest.raises(files.MismatchError):
        receiving.receive_all(tmp_path, [files.Entry("f", 3, "0" * 64)], {"f": 0}, iter([b"abc"]))
    assert not list(tmp_path.iterdir())
    with pytest.raises(OSError, match="leads out"):
        receiving.receive(tmp_path, files.Entry("../f", 0, ""), 0, iter([]))


def test_two_writers_of_one_file_do_not_disturb_each_other(tmp_path):
    entry = files.Entry("f", 4, hashlib.sha256(b"abcd").hexdigest())

    def interrupted_by_a_second_writer():
        yield b"ab"
        receiving.receive(tmp_path, entry, 0, iter([b"abcd"]))
        assert (tmp_path / "f").read_bytes() == b"abcd"
        yield b"cd"

    receiving.receive(tmp_path, entry, 0, interrupted_by_a_second_writer())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"abcd")]


def test_records_take_new_fields_and_refuse_a_newer_format():
    assert records.decode(StepId, b'{"format": 1, "attempt": 1, "step": 2, "later": 3}', "f") == StepId(1, 2)
    with pytest.raises(records.RecordError, match="Upgrade podlaunch"):
        records.decode(StepId, b'{"format": 2}', "f")
    with pytest.raises(records.RecordError, match="damaged"):
        records.decode(StepId, b'{"format": 1', "f")


shelves = st.lists(
    st.builds(SealedSteps, st.lists(st.integers(1, 6), max_size=3), st.booleans()), min_size=1, max_size=3
)


@given(
    shelves, st.integers(-1, 6), st.none() | st.integers(1, 6), st.sets(st.integers(1, 6), max_size=1), st.booleans()
)
def test_the_named_step_is_new_and_attainable_and_a_whole_one_is_never_missed(shelves, newest, named, void, keeping_up):
    step = choose_step(shelves, newest, named, void, keeping_up)
    whole = {each for each in range(newest + 1, 7) if all(each in shelf.sealed for shelf in shelves)} - void
    if whole:
        assert step == (min(whole) if keeping_up else max(whole))
    elif step is not None:
        assert step > newest and step not in void
        assert all(
            step in shelf.sealed or (not shelf.is_final and max(shelf.sealed, default=0) < step) for shelf in shelves
        )


def test_a_step_stays_named_while_a_slow_host_catches_up():
    assert choose_step([SealedSteps([10, 19, 20], False), SealedSteps([3, 4], False)], 0, 10, (), True) == 10


def put_part(store, prefix, worker, contents, workers=2):
    for path, content in contents.items():
        store.write(f"{commits.part_key(prefix, worker)}/{path}", content)
    manifest = Manifest(worker, workers, files.describe(store.path(commits.part_key(prefix, worker))))
    store.write(commits.manifest_key(prefix, worker), records.encode(manifest))


class DyingStore(FolderStore):
    deletions_left = math.inf

    def delete(self, key):
        self.deletions_left -= 1
        if self.deletions_left < 0:
            raise InterruptedError
        super().delete(key)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["save", "save", "half", "resume", "prune"]), st.integers(0, 4)), max_size=14)
)
def test_no_history_loses_the_newest_commits_or_accepts_a_torn_one(history):
    with tempfile.TemporaryDirectory() as folder:
        store, attempt, step, kept = DyingStore(Path(folder)), 1, 0, []
        for action, number in history:
            if action in ("save", "half"):
                step += 1
                for worker in (0, 1) if action == "save" else (number % 2,):
                    put_part(store, StepId(attempt, step).prefix, worker, {"shard": b"x"})
                kept = [*kept, StepId(attempt, step)][-2:] if action == "save" else kept
            elif action == "resume":
                kept = kept[: number % 3]
                attempt, step = attempt + 1, kept[-1].step if kept else 0
                assert commits.claim(store, Claim(attempt, "us", 2, "", kept[-1] if kept else None))
                assert not commits.claim(store, Claim(attempt, "them", 2, "", None))
            else:
                store.deletions_left = number
                with contextlib.suppress(InterruptedError):
                    commits.prune(store, keep=2)
            found = commits.committed(store)
            assert [commit.id for commit in found][-len(kept) :] == kept
            assert all(len(commit.manifests) == 2 and not commits.first_damaged_file(store, commit) for commit in found)


def test_a_file_on_one_host_and_a_folder_of_its_name_on_another_are_both_kept(tmp_path):
    store = FolderStore(tmp_path / "store")
    put_part(store, commits.results_prefix(1), 0, {"output/x": b"file", "output/y/in": b"0"})
    put_part(store, commits.results_prefix(1), 1, {"output/x/in": b"1", "output/y": b"file"})
    result_folders.publish_results(store, tmp_path, 1, 2, True)
    assert list(files.walk(tmp_path / "output")) == ["worker-1/x/in", "worker-1/y", "x", "y/in"]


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
def test_decisions(sights, stop):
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
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "Lower per_device_train_batch_size"),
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


def save_tensors(folder, tensors):
    header, data = {}, b""
    for name, (dtype, shape, values) in tensors.items():
        packed = {"F32": "<f", "F16": "<e", "F64": "<d", "BF16": "<f"}[dtype]
        raw = b"".join(struct.pack(packed, value)[2 * (dtype == "BF16") :] for value in values)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    encoded = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


@pytest.mark.parametrize(("dtype", "largest"), [("F32", 3.4e38), ("BF16", 3.38e38), ("F16", 65504), ("F64", 1.7e308)])
def test_finite_extremes_pass_and_nan_and_infinity_do_not(tmp_path, dtype, largest):
    save_tensors(tmp_path, {"w": (dtype, [3], [largest, -largest, 0])})
    check_model(tmp_path, {"w": [3]})
    for bad in (math.nan, math.inf, -math.inf):
        save_tensors(tmp_path, {"w": (dtype, [2], [largest, bad])})
        with pytest.raises(ModelError, match="NaN or infinite"):
            check_model(tmp_path, {})


def test_a_model_must_have_what_the_live_one_had(tmp_path):
    with pytest.raises(ModelError, match="no weights"):
        check_model(tmp_path, {})
    save_tensors(tmp_path, {"a": ("F32", [2], [1, 2]), "renamed": ("F32", [1], [3])})
    check_model(tmp_path, {"a": [2], "b": [1]})
    for expected, problem in (
        ({"a": [1, 2]}, "has shape"),
        ({"a": [2], "b": [1], "c": [4]}, "2 of 3 tensors are missing"),
    ):
        with pytest.raises(ModelError, match=problem):
            check_model(tmp_path, expected)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(ModelError, match="cut short"):
        check_model(tmp_path, {})


def test_tpu_chips_are_counted_by_their_pci_ids(tmp_path):
    for slot, (vendor, device) in enumerate([("0x1ae0", "0x005e"), ("0x1ae0", "0x005e"), ("0x1ae0", "0x0042")]):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / f"{slot}/vendor").write_text(vendor + "\n")
        (tmp_path / f"{slot}/device").write_text(device + "\n")
    assert devices.tpu_chips(tmp_path) == ["TPU v4"] * 2


def test_scratch_is_the_roomiest_local_disk_and_never_a_network_or_memory_one(tmp_path, monkeypatch):
    monkeypatch.setattr(facts, "SYSTEM_MOUNTS", ())
    home = Path("/dev")  # a file system other than the temporary folder's, on any machine
    for kind, expected in (("ext4", [home, tmp_path]), ("nfs4", [home]), ("tmpfs", [home])):
        assert list(facts.writable_disks(f"x {tmp_path} {kind} rw", home)) == list(map(str, expected))
    found = {"home": "/home/u", "disks": {"/home/u": 10, "/opt/dlami/nvme": 7000}}
    assert adopted.choose_scratch(found) == "/opt/dlami/nvme/podlaunch-u"
    assert adopted.choose_scratch(found | {"disks": {"/home/u": 10}}) == "/home/u/.podlaunch/scratch"


def test_a_host_behind_a_tunnel_is_not_given_a_loopback_address():
    line = HostLine("h:1", "h", Destination("h"), None, None)
    tunnelled = {"ssh_address": "127.0.0.1", "route_address": "192.0.2.5"}
    assert adopted.private_address(line, tunnelled, share_loopback=False) == "192.0.2.5"
    assert adopted.private_address(line, tunnelled, share_loopback=True) == "127.0.0.1"
    assert adopted.private_address(line, tunnelled | {"ssh_address": "192.0.2.9"}, False) == "192.0.2.9"
