"""The scripts of a converted SkyPilot task do what the task's did."""

import json
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.skypilot import places, syntax
from podlaunch.spec.jobfile import load_job
from support.wheels import make_wheel

COPYING = "podlaunch_payload.writable_environment"


def convert(folder, **task):
    """Convert a task, and return the job's requirements (or those of its requirements file), script and notes."""
    (folder / "task.yaml").write_text(json.dumps({"run": "true", **task}))
    notes, job = api.init_from("task.yaml").notes, load_job(folder / "launch.yaml").job
    written = folder / "launch-requirements.txt"
    lines = written.read_text().splitlines() if written.exists() else job.requirements
    return lines, (folder / "launch-run.sh").read_text(), notes


def run_script(folder, *arguments):
    (home := folder.parent / "home").mkdir(exist_ok=True)
    env = {"PATH": os.defpath, "HOME": str(home), "LAUNCH_OUTPUT_DIR": str(folder.parent / "output")}
    env["LAUNCH_ATTEMPT_DIR"] = str(folder.parent)
    return subprocess.run(["bash", "launch-run.sh", *arguments], cwd=folder, env=env, capture_output=True, text=True)


@pytest.mark.heavy
def test_a_converted_task_runs_with_installs_that_are_locked_and_installs_that_cannot_be(launch):
    index, links = launch.root / "index", launch.root / "links"
    make_wheel(index / "tinylib", "tinylib", "1"), make_wheel(links, "tinyapp", "1")
    (index / "tinylib/index.html").write_text('<a href="tinylib-1-py3-none-any.whl">x</a>')
    make_wheel(launch.folder / "later", "tinyapp", "2"), make_wheel(launch.folder / "later", "viauv", "3")
    launch.write("settings.json", "from-workdir\n")
    launch.write(
        "task.yaml",
        f"""
        workdir: .
        setup: |
          set -e
          conda activate tune || (conda create -n tune python=3.11 -y && echo new > state)
          pip install tinylib --index-url {index.as_uri()} && python -m pip install tinyapp
          python -c 'import tinyapp; print(tinyapp.VERSION)' > first
          cp -r later "$SKYPILOT_SETUP_NODE_RANK" && cd "$SKYPILOT_SETUP_NODE_RANK"
          pip install --no-index --no-deps tinyapp-2-py3-none-any.whl
        run: |
          conda activate tune
          if [ -d later ]; then uv pip install --system later/viauv-*.whl; fi
          versions=$(python -c 'import tinylib, tinyapp, viauv; print(tinylib.VERSION, tinyapp.VERSION, viauv.VERSION)')
          locked=$("$LAUNCH_ENVIRONMENT/bin/python" -c 'import tinyapp; print(tinyapp.VERSION)')
          cd / && echo got $(cat ~/sky_workdir/{{settings.json,state,first}}) $versions $locked
        """,
    )
    launch("init", "--from", "task.yaml")
    shown = launch("run", env={"PIP_FIND_LINKS": links.as_uri(), "LAUNCH_CACHE": str(launch.root / "cache")}).stdout
    assert "[0] got from-workdir new 1 1 2 3 1" in shown and "[1] got from-workdir new 1 1 2 3 1" in shown


@pytest.mark.heavy
@pytest.mark.long
def test_a_task_with_several_environments_makes_them_on_the_hosts(launch):
    make_wheel(launch.folder, "tinylib", "1"), make_wheel(launch.folder, "tinylib", "2")
    setup = """
        conda activate one
        if [ $? -ne 0 ]; then conda create -y -n one && conda activate one; fi
        pip install tinylib-1-*.whl
        conda deactivate
        python3 -m venv ~/two && . ~/two/bin/activate && pip install tinylib-2-*.whl
    """
    show = "python -c 'import tinylib; print(tinylib.VERSION)'"
    run = f"conda run -n one {show} > a\nsource ~/two/bin/activate\necho got $(cat a) $({show})"
    launch.write("task.yaml", json.dumps({"setup": setup, "run": run}))
    launch("init", "--from", "task.yaml")
    for _ in range(2):
        assert "[1] got 1 2" in launch("run").stdout


def test_the_workdir_is_found_in_every_spelling_and_quoting(here):
    (folder := here / "my code").mkdir()
    (folder / "a").write_text("x\n")
    spellings = ["~/sky_workdir/a", "$HOME/sky_workdir/a", '"${HOME}/sky_workdir/a"', '"$HOME"/sky_workdir/a']
    spellings += ["/home/ubuntu/sky_workdir/a", "'/root/sky_workdir/a'", "/home/$USER/sky_workdir/a", '"$FILE"']
    spellings += ['"${UNSET:-$HOME/sky_workdir}/a"', '"$(echo ~/sky_workdir)/a"']
    run = f'cd /  # it\'s not ~/sky_workdir\ncat {" ".join(spellings)}\ncat "$(cat <<END\n$HOME/sky_workdir/a\nEND\n)"'
    _, script, _ = convert(here, workdir="my code", run=run, envs={"FILE": "~/sky_workdir/a"})
    done = run_script(here)
    assert (done.stdout, done.stderr) == ("x\n" * (len(spellings) + 1), "") and "sky_workdir" not in script


@pytest.mark.parametrize("run", ["bash <<'END'\ncat ~/sky_workdir/a\nEND", "cd && cat sky_workdir/a", "bash inner.sh"])
def test_the_workdir_is_a_link_where_its_path_cannot_be_replaced(here, run):
    (here / "a").write_text("x\n")
    (here / "inner.sh").write_text("cat ~/sky_workdir/a" * ("inner" in run))
    convert(here, workdir=".", run=run)
    assert run_script(here).stdout == "x\n"


def test_mounts_are_found_and_a_bucket_for_results_is_collected(here):
    (here / "rows").write_text("row\n")
    mounts = {"~/data.txt": "rows", "inside/copy.txt": "rows", "/results": {"name": "mine"}, "/unnamed": "rows"}
    *_, notes = convert(here, file_mounts=mounts, run="cat $HOME/data.txt inside/copy.txt > '/results/all'")
    assert run_script(here, *[here / "rows"] * 3).stderr == ""
    assert (here.parent / "output/results/all").read_text() == "row\nrow\n"
    assert [note for note in notes if "never names" in note] == [
        "file_mounts: the script never names /unnamed. Code that opens it by that path must use $INPUT_UNNAMED instead"
    ]


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("pip3 install -q -U 'a>=1' b[x] > /dev/null 2>&1  # why", ["a>=1", "b[x]"]),
        ("echo one && sudo python3 -m pip install a==$VERSION; echo two", ["a==1.5"]),
        ("pip install --upgrade pip uv\nuv venv --seed\n. .venv/bin/activate\nuv pip install a", ["a"]),
        ("pip install git+http://127.0.0.1:9/a.git#egg=a", ["git+http://127.0.0.1:9/a.git#egg=a"]),
        ("pip install a -i http://127.0.0.1:9/x\npip install b", ["a --index-url http://127.0.0.1:9/x", "b"]),
        ("pip install --pre a --find-links=http://127.0.0.1:9", ["--pre", "--find-links http://127.0.0.1:9", "a"]),
        ("cd ~/sky_workdir/lib && pip install -r needs.txt -e '.[x]'", ["-r lib/needs.txt", "./lib[x]"]),
        ("pip install a[x]==1 b==1\npip install a==2 b", ["a[x]", "b==1", "a==2", "b"]),
        ("pip list | grep a || pip install a", ["a"]),
        ("conda activate e\nif [ $? -ne 0 ]; then\n  conda create -n e -y\n  pip install a\nfi", ["a"]),
        ('eval "$(conda shell.bash hook)"\nconda install -y -c pytorch pytorch=2.4 cudatoolkit', ["torch==2.4.*"]),
        ("conda env create -f lib/environment.yml\nconda run -n e true", ["numpy>=2", "a==1"]),
    ],
)
def test_installs_move_into_the_locked_environment(here, setup, expected):
    (here / "lib").mkdir()
    (here / "lib/needs.txt").touch(), (here / "lib/setup.py").touch()
    (here / "lib/environment.yml").write_text("dependencies: [python=3.11, numpy>=2, {pip: [a==1]}]")
    lines, script, _ = convert(here, setup=setup, envs={"VERSION": "1.5"})
    done = run_script(here)
    assert lines == expected and COPYING not in script and (done.returncode, done.stderr) == (0, "")


def test_a_variable_with_a_default_is_left_to_the_shell(here):
    setup = "pip install b --find-links ${WHEELS:-wheels}"
    lines, script, _ = convert(here, setup=setup, envs={"WHEELS": "/opt/wheels"})
    assert lines == [] and setup in script


@pytest.mark.parametrize(
    "line",
    [
        "cd cloned && pip install -r requirements.txt",
        'if [ "$GPU" = 1 ]; then\n  pip install b\nfi',
        "[ -e flag ] && pip install b",
        "pip install b || true",
        "MAX_JOBS=4 pip install b\npip install --no-deps c",
        "pip install b==$UNKNOWN",
        "pip uninstall -y a",
    ],
)
def test_an_install_that_depends_on_the_host_stays_and_so_do_later_ones(here, line):
    (here / "requirements.txt").touch()
    lines, script, _ = convert(here, setup=f"pip install a\n{line}\npip install z")
    assert lines == ["a"] and COPYING in script and f"(\n{line}\npip install z\n)" in script


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("pip install a torch==1.13.1+cu116", f"{COPYING} 3.10"),
        ("pip install a http://127.0.0.1:9/b-1-cp39-cp39-linux_x86_64.whl", f"{COPYING} 3.9"),
        ("conda create -n old python=3.8 -y\npip install a", "uv venv --seed --python 3.8"),
        ("uv venv\nuv pip install a\nuv sync", "uv venv --seed\nuv pip install a\nuv sync"),
    ],
)
def test_a_task_that_needs_its_own_python_keeps_its_installs(here, setup, expected):
    lines, script, notes = convert(here, setup=setup)
    assert not lines and expected in script and any("are not locked" in note for note in notes)


def test_what_setup_adds_to_bashrc_reaches_run_and_not_the_accounts_own_file(here):
    convert(here, setup="echo 'export SIZE=7' >> ~/.bashrc", run="echo $SIZE")
    assert run_script(here).stdout == "7\n" and not (here.parent / "home/.bashrc").exists()


def test_a_setup_that_fails_under_set_e_stops_the_job(here):
    convert(here, setup="set -e\n(exit 7)\necho went on", run="echo ran")
    done = run_script(here)
    assert (done.returncode, done.stdout) == (7, "")


def test_a_pipeline_is_named_with_its_tasks_and_one_of_a_single_task_is_converted(here):
    task = here / "task.yaml"
    task.write_text("name: both\n---\nname: prepare\nrun: echo a\n--- # next\nname: tune\nrun: echo b\n")
    with pytest.raises(InputError, match=r"pipeline of 2 tasks: prepare \(line 2\), tune \(line 5\).*init --from"):
        api.init_from(task)
    task.write_text("---\nname: one\n---\nnum_nodes: none\nrun: echo a\n")
    with pytest.raises(InputError, match=r"task\.yaml:4: num_nodes"):
        api.init_from(task)
    task.write_text("name: one\n---\nrun: |\n  echo a\n  echo ---\n---\n")
    api.init_from(task)
    assert run_script(here).stdout == "a\n---\n"


@given(st.lists(st.sampled_from([*"'\"`\\\n ()#;&|{}a", "$(", "${", "<<E", "E", "if", "fi", "~/sky_workdir"])))
def test_any_text_is_scanned_into_commands_that_do_not_overlap(pieces):
    script = syntax.parse(text := "".join(pieces))
    bounds = [bound for command in script.commands for bound in (command.start, command.end)]
    assert bounds == sorted(bounds) and len(script.quoting) == len(text)
    assert places.with_variables(text, {"/absent": "X"}) == text
