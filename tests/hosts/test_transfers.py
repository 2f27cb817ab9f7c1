"""`push` and `pull`."""

import os

import psutil
import pytest

from podlaunch_payload.helper import change_detection
from support.waiting import wait_for

pytestmark = pytest.mark.slow


def tree(root):
    return {
        str(path.relative_to(root)): (path.read_bytes(), path.stat().st_mode & 0o777) if path.is_file() else None
        for path in root.rglob("*")
    }


def test_a_tree_comes_back_as_it_went_and_only_changes_travel(shared):
    for name in ("plain", "empty", "sub/with space", "sub/안녕 $x & 'q'", "-dash", "new\nline"):
        shared.write(f"src/{name}", "" if name == "empty" else name).chmod(0o750 if name == "plain" else 0o644)
    (shared.folder / "src/hollow").mkdir()
    shared("push", "src", "far/away")
    assert [each["bytes"] for each in shared.json("push", "src", "far/away")] == [0, 0]
    shared.write("src/plain", "PLAIN")
    assert [each["bytes"] for each in shared.json("push", "src", "far/away")] == [5, 5]
    shared("pull", "far/away", "back")
    for worker in (0, 1):
        assert tree(shared.folder / f"back/worker-{worker}/away") == tree(shared.folder / "src")


def test_where_things_land(shared):
    shared.write("dir/a.txt", "a")
    for words in (["dir/a.txt"], ["dir/a.txt", "b.txt"], ["dir/a.txt", "into/"], ["dir"], ["dir", "~/in/"]):
        shared("push", "-w", "0", *words)
    listed = shared("ssh", "--", "find . -type f | sort").stdout.split()
    assert listed == ["./a.txt", "./b.txt", "./dir/a.txt", "./in/dir/a.txt", "./into/a.txt"]
    shared("pull", "-w", "0", "b.txt", "renamed.txt")
    shared("pull", "-w", "0", "into")
    assert (shared.folder / "renamed.txt").read_text() == (shared.folder / "into/a.txt").read_text() == "a"


def test_a_file_that_one_host_lacks_does_not_hide_the_others(shared):
    shared("ssh", "-w", "1", "--", "echo only > note")
    done = shared("pull", "note", "got", expect=1)
    assert "worker 0" in done.stderr and "note: No such file" in done.stderr
    assert (shared.folder / "got/worker-1/note").read_text() == "only\n"
    assert "Did you mean 'got'" in shared("push", "gott", expect=2).stderr


def test_a_cut_transfer_resumes_in_both_directions(launch, site):
    relay = site.relay(server := site.server())
    site.adopt(site.name("node", relay))
    content = os.urandom(60_000_000)
    (launch.folder / "big").write_bytes(content)
    for words, copy in ((("push", "big"), server.home / "big"), (("pull", "big", "back"), launch.folder / "back")):
        relay.carried, relay.cut_after = 0, 40_000_000
        launch(*words, "--stack", "site")
        assert relay.cut_after is None
        assert copy.read_bytes() == content
        assert relay.carried < 85_000_000  # starting over would carry 100 MB


def test_no_partial_file_has_the_final_name(launch, site):
    relay = site.relay(server := site.server())
    site.adopt(site.name("node", relay))
    (server.home / "big").write_bytes(os.urandom(30_000_000))
    relay.carried, relay.freeze_after = 0, 10_000_000
    process = launch.spawn("pull", "--stack", "site", "big", "into/")
    wait_for(lambda: any(path.stat().st_size for path in launch.folder.glob("into/.*")))
    wait_for(lambda: not relay.flowing.is_set())
    process.kill()
    process.wait()
    assert not (launch.folder / "into/big").exists()
    relay.flowing.set()
    (partial,) = launch.folder.glob("into/.*")
    whole_so_far = partial.read_bytes()
    partial.write_bytes(b"stale")
    launch("pull", "--stack", "site", "big", "into/")
    assert (launch.folder / "into/big").read_bytes() == (server.home / "big").read_bytes()
    (launch.folder / "into/big").unlink()
    partial.write_bytes(whole_so_far)
    assert launch.json("pull", "--stack", "site", "big", "into/")[0]["bytes"] < 30_000_000
    assert os.listdir(launch.folder / "into") == ["big"]


@pytest.mark.parametrize(("setting", "channels"), [("AllowTcpForwarding yes", 12), ("AllowTcpForwarding no", 0)])
def test_large_uploads_take_more_channels_where_the_server_allows(launch, site, setting, channels):
    (server,) = site.adopt_new(1, more=[setting])
    (helper,) = launch.json("ssh-all", "--stack", "site", "echo $PPID")
    sockets = psutil.Process(int(helper["stdout"])).net_connections
    for name in ("first", "second"):
        (launch.folder / name).write_bytes(content := os.urandom(40_000_000))
        launch("push", "--stack", "site", name)
        assert (server.home / name).read_bytes() == content
        wait_for(lambda: [each.status for each in sockets()] == [psutil.CONN_ESTABLISHED] * channels)
    assert server.logins() == 1


def test_a_remembered_hash_does_not_outlive_a_change_that_keeps_size_and_time(launch):
    def overwrite(path, start):
        before = path.stat()
        with path.open("r+b") as file:
            file.write(start)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def pushed():
        wait_for(
            lambda: all(
                change_detection.is_reliable(change_detection.at(str(path))) for path in (source, copy) if path.exists()
            )
        )
        return launch.json("push", "-w", "0", source, copy)[0]["bytes"]

    launch.env["LAUNCH_CACHE"] = str(launch.root / "cache")
    source, copy, size = launch.folder / "big", launch.folder / "copy", 20_000_000
    source.write_bytes(bytes(size))
    assert [pushed(), pushed()] == [size, 0] and any(launch.root.glob("cache/hashes/*"))
    for path in (source, copy):
        overwrite(path, path.name.encode())
        assert pushed() == size and copy.read_bytes() == source.read_bytes()
