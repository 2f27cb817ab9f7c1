"""A job's `checkpoints.pattern` is refused unless whole saves can be told from others."""

import json

import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.spec import jobfile, save_pattern


def load(folder, checkpoints, hosts=2, **keys):
    for name in ("train.py", "train.sh"):
        (folder / name).touch()
    (path := folder / "launch.yaml").write_text(json.dumps({"script": "train.py", "checkpoints": checkpoints} | keys))
    loaded = jobfile.load_job(path)
    save_pattern.check_for_hosts(loaded.job.checkpoints, hosts, loaded.document)
    return save_pattern.for_agent(loaded.job.checkpoints, hosts)


@pytest.mark.parametrize(
    ("checkpoints", "problem"),
    [
        *(({"pattern": path}, "below the job's folder") for path in ("/a", "../a", "~/a", "$HOME/a", "s3://b/a")),
        *(({"pattern": path}, "files or folders of one save") for path in ("", ".", "*", "{output_dir}")),
        *(({"pattern": path}, "has no meaning") for path in ("a{epoch}", "a{step:06d}", "**/a", "a[0-9]", "a{")),
        ({"pattern": "s%06d.pt"}, "has no meaning"),
        ({"pattern": "out\\a.pt"}, "separate folders with /"),
        ({"pattern": "a.pt, b.pt"}, "as a list"),
        ({"pattern": "a.pt", "done": "true"}, "takes the name of the file"),
        ({"resume_args": ["--resume {checkpoint}"]}, "would be one argument"),
        ({"resume_args": ["--resume", "{ckpt}"]}, "{ckpt} is not filled in"),
        ({"resume_args": ["--resume=$LAUNCH_RESUME_FROM"]}, "Write {checkpoint}"),
        ({"pattern": "a{step}*"}, "fixed text between"),
        ({"pattern": "out/ckpt.pt"}, 'name that file: `done: "ckpt.pt"`'),
        ({"done": "done"}, "goes with `checkpoints.pattern`"),
        ({"atomic": True}, "goes with `checkpoints.pattern`"),
        ({"pattern": ["latest", "step-{step}"], "done": "done"}, "Put first the pattern that names each save"),
        ({"pattern": "step-{step}", "done": "*.pt"}, "Name one file"),
        ({"pattern": "ckpt.pt", "done": "{step}.done"}, "Name one file"),
        ({"pattern": "step-{step}", "done": "done/"}, "names a folder"),
        ({"pattern": "step-{step}", "done": "done"}, "on 2 hosts, add `checkpoints.done_covers`"),
        ({"pattern": "last", "done": "done", "done_covers": "own_host"}, "hosts' files are of the same save"),
        ({"pattern": "last", "done": "rank-{rank}.pt"}, "ranks' files are of the same save"),
        ({"pattern": "s-{step}", "done": "{rank}.pt", "done_covers": "all_hosts"}, "covers only its own rank"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused_with_the_reason(tmp_path, checkpoints, problem):
    with pytest.raises(InputError, match="checkpoints") as refusal:
        load(tmp_path, checkpoints)
    assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"script": None, "train": {"model": "a/b", "data": "train.py"}}, "goes with `script` or `module`"),
        ({"script": "train.sh"}, "cannot count the ranks"),
    ],
)
def test_a_pattern_that_does_not_suit_the_program_is_refused(tmp_path, keys, problem):
    with pytest.raises(InputError, match=problem):
        load(tmp_path, {"pattern": "step-{step}", "done": "rank-{rank}.pt"}, **keys)


def test_one_host_needs_no_word_on_what_the_done_file_covers(tmp_path):
    pattern = load(tmp_path, {"pattern": "{output_dir}/model_*.pt", "done": "model_*.pt", "atomic": True}, hosts=1)
    assert (pattern.paths, pattern.atomic, pattern.covers_all_hosts) == (["{output_dir}/model_*.pt"], True, False)


def test_a_dry_run_shows_what_a_save_and_a_resume_will_use(here):
    (here / "train.py").touch()
    (here / "launch.yaml").write_text(
        "script: train.py\nenvironment: minimal\nargs: ['--from={checkpoint}']\n"
        "checkpoints: {pattern: my out/a.pt, done: a.pt, done_covers: all_hosts, resume_args: [-r, '{checkpoint}']}"
    )
    events = []
    api.dry_run(report=events.append)
    shown = "\n".join(event.message for event in events)
    assert "A save is 'my out/a.pt', and is whole once a.pt is written" in shown
    assert "A resume adds the arguments -r '{checkpoint}'" in shown
    assert "args: {checkpoint} reaches the script as typed" in shown
