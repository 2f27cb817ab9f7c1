"""Two jobs on Python alone: one that saves a made-up model, and one that reads an earlier run's."""

import json

SAVE = """
model = OUTPUT / "model"
model.mkdir()
if WORKER == 0:
    (model / "config.json").write_text(os.environ["CONFIG"])
if WORKER < 2:
    (model / f"pytorch_model-{WORKER}.bin").write_text(f"weights {os.environ['MARK']} of worker {WORKER}")
"""
READ = """
found = {path.name: path.read_text() for path in Path(sys.argv[1]).iterdir()}
tell(f"{os.environ['LAUNCH_RUN']}-{ATTEMPT}-{WORKER}", found)
(OUTPUT / "done").touch()
"""
CONFIG = json.dumps({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2})


def save_model(launch, *flags, mark="A", **keys):
    """Run `first`, whose model lies in parts on the first two hosts."""
    launch.job(SAVE, name="first", env={"MARK": mark, "CONFIG": CONFIG}, **keys)
    launch("run", *flags)


def write_reader(launch, **keys):
    launch.job(READ, name="second", inputs={"earlier": "run:first"}, args=["{earlier}"], **keys)


def saved(mark="A", workers=2):
    """Return what `save_model` saves, as the reader tells it."""
    weights = {f"pytorch_model-{worker}.bin": f"weights {mark} of worker {worker}" for worker in range(workers)}
    return {"config.json": CONFIG, **weights}
