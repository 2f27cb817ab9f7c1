"""Scripts that take an earlier run's model under `inputs`, on real hosts."""

import json
import shutil

import pytest

from support.chains import save_model, saved, write_reader
from support.stopping import other_machine

pytestmark = pytest.mark.heavy


def test_a_link_gives_the_same_bytes_until_the_earlier_run_is_removed(launch):
    save_model(launch)
    write_reader(launch)
    launch("run")
    assert launch.heard("second-1-0") == launch.heard("second-1-1") == saved()
    (origin,) = launch.json("status", "second")["origins"]
    assert (origin["key"], origin["run"], origin["attempt"], origin["adapter"]) == ("inputs.earlier", "first", 1, None)
    assert "inputs.earlier: run first, attempt 1" in launch("status", "second").stdout
    assert "run first, attempt 1" in (launch.results("second") / "report.html").read_text()

    launch("resume", "first", "--step", "0", "--set", "env.MARK=B")
    launch.folder = launch.folder.rename(launch.root / "moved")
    for inputs in launch.home.glob("stacks/*/local/host-*/scratch/podlaunch/inputs"):
        shutil.rmtree(inputs)
    launch("resume", "second", "--step", "0", "--set", "env.OTHER=1")
    assert launch.heard("second-2-1") == saved("A")
    launch("resume", "second", "--step", "0", "--set", "inputs.earlier=run:first")
    assert launch.heard("second-3-1") == saved("B")
    assert launch.json("status", "second")["origins"][0]["attempt"] == 2
    itself = launch("resume", "second", "--step", "0", "--set", "inputs.earlier=run:second", expect=2)
    assert "cannot start from its own model" in itself.stderr

    asked = launch("rm", "first", expect=2).stderr
    assert "warning: run second starts from the model of run first, and cannot be resumed" in asked
    assert len(launch.json("rm", "first", "-y")["warnings"]) == 1
    save_model(launch, mark="C")
    refusal = launch("resume", "second", "--step", "0", expect=2).stderr
    assert "needs the model of run first" in refusal and "Run first has been removed" in refusal


@pytest.mark.long
def test_another_machine_resumes_a_run_whose_earlier_run_was_in_a_folder_here(launch, cloud):
    root = cloud.storage.make("s3://mine/runs")
    save_model(launch)
    write_reader(launch, checkpoints={"store": root})
    launch("run")
    assert launch.json("rm", "first", "-y")["warnings"] == []  # the bucket has a copy

    other = other_machine(launch, cloud)
    other("resume", f"{root}/second", "--step", "0")
    assert launch.heard("second-2-1") == saved()
    assert other.json("status", "second")["origins"][0]["run"] == "first"
    other("rm", "second", "-y")
    assert not cloud.storage.keys(root)


@pytest.mark.long
def test_rm_warns_of_another_machines_run_and_a_name_that_is_used_again_is_noticed(launch, cloud):
    root = cloud.storage.make("gs://mine/runs")
    save_model(launch, checkpoints={"store": root})
    other = other_machine(launch, cloud)
    other("collect", f"{root}/first")
    write_reader(other, checkpoints={"store": root})
    other("run")
    assert other.heard("second-1-0") == saved()

    assert "run second starts from" in launch.json("rm", "first", "-y")["warnings"][0]
    save_model(launch, mark="B", checkpoints={"store": root})  # the same keys and sizes
    assert "pytorch_model-0.bin is missing or has changed" in other("resume", "second", "--step", "0", expect=2).stderr


@pytest.mark.long
def test_a_script_gets_an_adapter_that_names_its_base_on_the_host_and_its_own_adapter_can_be_chained(launch):
    adapt = """
    given = Path(sys.argv[1])
    is_adapter = (given / "adapter_config.json").exists()
    base = json.loads((given / "adapter_config.json").read_text())["base_model_name_or_path"] if is_adapter else given
    before = (given / "adapter_model.bin").read_text() if is_adapter else ""
    tell(os.environ["LAUNCH_RUN"], [before, (Path(base) / "pytorch_model.bin").read_text()])
    (model := OUTPUT / "model").mkdir()
    if WORKER == 0:
        (model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
        (model / "adapter_model.bin").write_text(before + os.environ["LAUNCH_RUN"])
    """
    launch.write("base/config.json", json.dumps({}))
    launch.write("base/pytorch_model.bin", "the base")
    for name, given in (("a", "base"), ("b", "run:a"), ("c", "run:b")):
        launch.job(adapt, name=name, inputs={"given": given}, args=["{given}"])
        for inputs in launch.home.glob("stacks/*/local/host-*/scratch/podlaunch/inputs"):
            shutil.rmtree(inputs)
        launch("run")
    assert launch.heard("c") == ["ab", "the base"]
