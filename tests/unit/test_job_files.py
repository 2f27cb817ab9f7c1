"""Bad input gets one message that names the place and the next step, before any host is touched."""

import json

import pytest

from podlaunch import api
from podlaunch.errors import InputError
from podlaunch.spec.jobfile import load_job

SCRIPT = "script: job.py\nengine: plain\n"
TRAIN = "train:\n  model: owner/name\n  data: data.jsonl\n"


@pytest.fixture
def job(here):
    (here / "job.py").touch()
    (here / "data.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')

    def write(content):
        (here / "launch.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return here / "launch.yaml"

    return write


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (SCRIPT + "enviroment: cpu", "launch.yaml:3: enviroment: unknown key. Did you mean 'environment'?"),
        ("train:\n  modle: x\n  data: d", "launch.yaml:2: train.modle: unknown key. Did you mean 'model'?"),
        ("train:\n  model: x", "launch.yaml:1: train.data: this key is required"),
        (SCRIPT + "checkpoints:\n  kep: 2", "launch.yaml:4: checkpoints.kep: unknown key. Did you mean 'keep'?"),
        (SCRIPT + "checkpoints: {keep: many}", "checkpoints.keep: expected a valid integer, found 'many'"),
        (SCRIPT + "checkpoints: {keep: true}", "checkpoints.keep: this is not a true-or-false setting"),
        (SCRIPT + "checkpoints: {keep: 0}", "checkpoints.keep: expected greater than 0"),
        (SCRIPT + "checkpoints: {store: 'az://bucket'}", "checkpoints.store: of URLs, only s3://BUCKET/PATH"),
        (SCRIPT + "inputs: {a: 's3://bucket/*.json'}", "without wildcards"),
        (SCRIPT + "inputs: {a: 'gs://bucket/../b'}", "inputs.a: of URLs"),
        (SCRIPT + "stage: [model]", "goes with `train`"),
        (SCRIPT + "checkpoints: {store: job.py/x}", "job.py is not a folder that you can write to"),
        (
            "script: job.py\nengine: deepsped",
            "launch.yaml:2: engine: 'deepsped' is not a choice. Did you mean 'deepspeed'?",
        ),
        ("script: job.py\nengine: deepspeed\nenvironment: minimal", "launch.yaml:2: engine: needs deepspeed"),
        (SCRIPT + "environment: cpuu", "Did you mean 'cpu'?"),
        (SCRIPT + "script: other.py", "launch.yaml:3: script is set twice, first at launch.yaml:1"),
        ("script: jobb.py", "jobb.py does not exist. Did you mean 'job.py'?"),
        ("script: /etc/passwd", "is sent to the hosts"),
        (SCRIPT + "module: pkg", "module: cannot go with `script`"),
        ("module: train.py", "not a module's name"),
        ("name: x", "nothing to run"),
        (SCRIPT + "name: ../up", "cannot name a run"),
        (SCRIPT + "args: --one string", "args: expected a valid list"),
        (SCRIPT + "args: ['{outputdir}']", "args[0]: {outputdir} is not an input. Did you mean 'output_dir'?"),
        (SCRIPT + "args: [{output_dir}]", "args[0]: YAML reads {output_dir} as a mapping"),
        (SCRIPT + "env: {BAD-NAME: x}", "env.BAD-NAME: not a variable's name"),
        (SCRIPT + "env: {LAUNCH_RUN: x}", "set by podlaunch"),
        (SCRIPT + "env: {T: x}\nsecrets: [T]", "env.T: is also under `secrets`"),
        (SCRIPT + "requirements: ['--index-url x']", "requirements[0]: not a requirement"),
        (SCRIPT + "apt: ['x; reboot']", "not the name of a Debian package"),
        (SCRIPT + "setup: ./absent.sh", "absent.sh does not exist"),
        (SCRIPT + "inputs: {corpus: nowhere}", "launch.yaml:3: inputs.corpus:"),
        (SCRIPT + "outputs: [../x]", "below the job's folder"),
        (SCRIPT + "env:\n\tA: b", "launch.yaml:4: not valid YAML"),
        (SCRIPT + "env: !!python/object/apply:os.system [true]", "env: expected a set of"),
        (
            TRAIN + "  args: {learning_rat: 1}",
            "train.args.learning_rat: not a field of SFTConfig. Did you mean 'learning_rate'?",
        ),
        (TRAIN + "  args: {max_seq_length: 9}", "Did you mean 'max_length'?"),
        (TRAIN + "  args: {max_steps: 1.5}", "launch.yaml:4: train.args.max_steps: expected a whole number"),
        (TRAIN + "  args: {max_steps: true}", "expected a whole number"),
        (TRAIN + "  args: {lr_scheduler_type: cosin}", "Did you mean 'cosine'?"),
        (TRAIN + "  args: {output_dir: x}", "podlaunch chooses it"),
        (TRAIN + "  args: {eval_strategy: steps}", "Set train.data.eval"),
        (TRAIN + "  lora: {r: 4}", "has no effect without `method: lora`"),
        (TRAIN + "  strategy: {zero_stage: 3}\nengine: torchrun", "ZeRO needs `engine: deepspeed`"),
        (TRAIN.replace("data.jsonl", "date.jsonl"), "launch.yaml:3: train.data.path: "),
        (TRAIN.replace("data.jsonl", "{path: data.jsonl, eval: 2}"), "leaves none of 2 rows"),
        (TRAIN.replace("owner/name", "./absent"), "absent does not exist"),
        (TRAIN.replace("owner/name", "."), "has no readable config.json"),
        (TRAIN.replace("data.jsonl", "{path: data.jsonl, eval: '2'}"), "leaves none of 2 rows"),
        ("script:\xa0job.py\nengine: plain", "no-break space"),
        ("```yaml\nscript: job.py\n```", "Markdown fence"),
        ("", "is empty"),
        ("- a list", "is not a set of `key: value` lines"),
        ("a: &a [*a]", "too deeply"),
        ("a: &a {<<: *a}", "too deeply"),
        ("a: " + "[" * 5000, "too deeply"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)), "too deeply"),
        ("#" * 2_000_000, "over 1 MB"),
        (SCRIPT.encode() + "name: 이름".encode("cp949"), "launch.yaml:3: not UTF-8"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_bad_jobs(job, content, expected):
    job(content)
    with pytest.raises(InputError) as refusal:
        api.dry_run()
    assert expected in str(refusal.value)


def test_text_stays_as_typed_and_numbers_are_numbers(job):
    loaded = load_job(job(SCRIPT + "name: 007\nargs: [1e-5, 1.10, no, null]\nenv: {A: 007, B: true, C: }\napt:\n")).job
    assert (loaded.name, loaded.args, loaded.apt) == ("007", ["1e-5", "1.10", "no", "null"], [])
    assert loaded.env == {"A": "007", "B": "true", "C": ""}
    args = "{learning_rate: 5e-5, max_steps: 1e3, packing: yes, save_strategy: no, max_length: null}"
    assert json.dumps(load_job(job(f"{TRAIN}  args: {args}")).job.train.args) == (
        '{"learning_rate": 5e-05, "max_steps": 1000, "packing": true, "save_strategy": "no", "max_length": null}'
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(job, encoding):
    assert load_job(job((SCRIPT + "env: {A: 안녕}\n").replace("\n", "\r\n").encode(encoding))).job.env == {"A": "안녕"}


def test_values_given_with_set(job):
    path = job(TRAIN)
    changes = [
        "train.args.learning_rate=1e-4",
        "env.X=a: b #c",
        'env.J={"k": 1}',
        "requirements=[a, b]",
        "train.data.limit=1",
    ]
    changed = load_job(path, changes).job
    assert (changed.train.args, changed.requirements) == ({"learning_rate": 1e-4}, ["a", "b"])
    assert changed.env == {"X": "a: b #c", "J": '{"k": 1}'}
    assert (changed.train.data.limit, changed.train.data.path) == (1, str(path.with_name("data.jsonl")))
    lists = load_job(path, ["train.ask=[007]", "setup=[ -e x ] || true", "env.args=[1]"]).job
    assert (lists.train.ask, lists.setup, lists.env) == (["007"], "[ -e x ] || true", {"args": "[1]"})
    for bad, expected in (("nonsense", "KEY=VALUE"), ("train.methd=lora", "--set: train.methd: unknown key")):
        with pytest.raises(InputError, match=expected):
            load_job(path, [bad])


def test_a_secrets_value_may_not_be_written_in_the_job(job, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-value")
    job(SCRIPT + "secrets: [TOKEN]\nargs: [--token=made-up-value]")
    with pytest.raises(InputError, match="secret TOKEN is written") as refusal:
        api.dry_run()
    assert "made-up-value" not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "config:\n  podlaunch:kind: local\n  podlaunch:host: 3",
            "Pulumi.mine.yaml:3: .* Did you mean 'podlaunch:hosts'",
        ),
        ("config:\n  podlaunch:kind: local\n  hosts: 3", "Did you mean 'podlaunch:hosts'"),
        ("config:\n  podlaunch:kind: local\n  podlaunch:hosts: 0", "Pulumi.mine.yaml:3: .* greater than or equal to 1"),
        ("config:\n  podlaunch:kind: local\n  podlaunch:hosts: true", "not a true-or-false"),
        ("config:\n  podlaunch:kind: locl", "Did you mean 'local'"),
        ("confg: {}", "Did you mean 'config'"),
    ],
)
def test_bad_stack_files(here, content, expected):
    api.init()
    (here / "stacks/Pulumi.mine.yaml").write_text(content)
    with pytest.raises(InputError, match=expected):
        api.dry_run(stack="mine")


def test_the_plan_gives_each_host_its_own_rank_and_no_ssh(here):
    plan = api.dry_run("persona")
    for worker, host in enumerate(plan.hosts):
        assert "--no_ssh" in host.launcher and host.launcher[host.launcher.index("--node_rank") + 1] == str(worker)
        assert "worker-0 slots=1\nworker-1 slots=1\n" in host.files.values()
    assert plan.code == [] and not list(here.iterdir())


def test_a_path_inside_a_mapping_given_to_set_starts_at_the_current_folder(here):
    (here / "job").mkdir()
    (here / "job/launch.yaml").write_text("{train: {model: a/b, data: c/d}}")
    (here / "rows.jsonl").write_text('{"text": "a"}\n')
    job = load_job(here / "job/launch.yaml", ["train.data={path: rows.jsonl, limit: 1}"]).job
    assert (job.train.data.path, job.train.data.limit) == (str(here / "rows.jsonl"), 1)
