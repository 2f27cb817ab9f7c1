"""Jobs on older releases of DeepSpeed: the launcher's arguments, `--local_rank`, and resharding."""

import base64
import json
import os
from pathlib import Path

import pytest

from podlaunch import api
from podlaunch.checkpoints.layouts import layout_of
from podlaunch.errors import RefusedError
from podlaunch_payload.agent import rank
from podlaunch_payload.train.patches import old_deepspeed, zero_resume

DECLARES = "parser.add_argument(\n    '--local_rank', type=int, default=-1)\n"
READS = "torch.cuda.set_device(args.local_rank)\n"


def write_job(here, source="", **keys):
    (here / "train.py").write_text(source)
    (here / "launch.yaml").write_text(json.dumps({"script": "train.py", "engine": "deepspeed"} | keys))


def test_the_engines_command_is_translated_for_the_launcher_that_every_release_has(here):
    write_job(here)
    host = api.dry_run(stack="p4d-x2").hosts[1]
    assert host.launcher[1:4] == ["-P", "-m", old_deepspeed.RUNNER]

    def read_hostfile(path):
        return {name: int(slots) for name, slots in (line.split(" slots=") for line in host.files[path].splitlines())}

    world, *rest = old_deepspeed.launcher_arguments(host.launcher[4:], read_hostfile)
    slots = json.loads(base64.urlsafe_b64decode(world.removeprefix("--world_info=")))
    assert slots == {"worker-0": list(range(8)), "worker-1": list(range(8))}
    assert rest[:2] == ["--node_rank", "1"] and rest[-5:] == host.launcher[-5:]
    options = [word for word in rest if word.startswith("--")]
    assert options == ["--node_rank", "--master_addr", "--master_port", "--no_local_rank", "--no_python"]


def test_a_rank_gets_its_local_rank_only_where_that_is_an_arguments_whole_value(tmp_path, monkeypatch):
    given = ["--local_rank={local_rank}", "{local_rank}", "I am {local_rank}", "a=b"]
    program = ["sh", "-c", f'printf "%s\\n" "$@" > {tmp_path}/seen', "sh", *given]
    (tmp_path / "order.json").write_text(json.dumps({"program": program}))
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert rank.main(str(tmp_path)) == 0
    assert (tmp_path / "seen").read_text().splitlines() == ["--local_rank=1", "1", *given[2:]]


@pytest.mark.parametrize(
    ("source", "keys", "is_warned"),
    [
        (DECLARES + READS, {}, True),
        (DECLARES + READS, {"args": ["--local_rank={local_rank}"]}, False),
        (DECLARES + READS + "os.environ['LOCAL_RANK']", {}, False),
        (DECLARES, {}, False),  # it only tolerates the option
        (READS, {}, False),  # as with TrainingArguments, which reads the variable
    ],
)
def test_a_script_that_depends_on_local_rank_is_told_how_to_get_it(here, source, keys, is_warned):
    write_job(here, source, environment="minimal", requirements=["deepspeed"], **keys)
    events = []
    api.dry_run(report=events.append)
    assert any('Add "--local_rank={local_rank}"' in event.message for event in events) == is_warned


def zero_layout(stage):
    kinds = ("optim", "model") if stage == 3 else ("optim",)
    shards = [f"global_step5/zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for rank in (0, 1) for kind in kinds]
    return layout_of(["trainer_state.json", "global_step5/mp_rank_00_model_states.pt", *shards])


@pytest.mark.parametrize(("stage", "needed"), [(2, "0.14.5"), (3, "0.18")])
def test_a_release_without_a_converter_is_refused_on_another_number_of_ranks(stage, needed):
    with pytest.raises(RefusedError, match=f"cannot reshard it for 1. .* on 2 ranks, or with DeepSpeed {needed} or"):
        zero_layout(stage).check_converter(1, "0.14.4", print)


@pytest.mark.parametrize(
    ("stage", "ranks", "version", "warnings"),
    [(3, 1, "0.17.6", 1), (3, 1, "0.18.0", 0), (2, 1, "0.14.5", 0), (3, 2, "0.14.4", 0), (3, 1, "", 0)],
)
def test_resharding_that_may_work_gets_at_most_a_warning(stage, ranks, version, warnings):
    events = []
    zero_layout(stage).check_converter(ranks, version, events.append)
    assert len(events) == warnings


def test_a_dry_run_refuses_a_checkpoint_that_the_pinned_release_cannot_reshard(here):
    write_job(here, environment="minimal", requirements=["deepspeed==0.14.4"])
    Path("saved/global_step5").mkdir(parents=True)
    Path("saved/global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    Path("saved/trainer_state.json").write_text('{"global_step": 5}')
    with pytest.raises(RefusedError, match=r"DeepSpeed 0\.14\.4 cannot reshard it for 2"):
        api.dry_run(resume_from="saved")
    assert api.dry_run(resume_from="saved", overrides=["setup=pip install -U deepspeed"]).hosts


@pytest.mark.parametrize("own", [{}, {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}, {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}])
def test_torch_reads_any_object_only_during_a_load_and_only_if_the_job_has_not_chosen(monkeypatch, own):
    monkeypatch.setattr(os, "environ", dict(own))
    with zero_resume.reading_pickled_objects():
        assert os.environ == (own or {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"})
    assert os.environ == own
