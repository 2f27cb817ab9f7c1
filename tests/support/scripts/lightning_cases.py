"""Runs Lightning scripts through attempts below argv[1], without a launcher, and writes what happened to results.json.

Each rank is a fork of this process, which saves it the imports, and is a host with a folder of its own. This process
stages their saves as an agent does, and puts them back. Further arguments choose among the cases.
"""

import dataclasses
import importlib
import json
import os
import pickle
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo  # which every optimizer imports
from lightning_net import Net, Settings, digest, loader, pl

from podlaunch_payload import records, startup
from podlaunch_payload.agent import final_model, hardlinks, named_saves, put_back
from podlaunch_payload.agent.layout import HostFolders, own_attempt
from podlaunch_payload.store import stages

Checkpoint = pl.callbacks.ModelCheckpoint
CASES = {}


@dataclasses.dataclass
class Case:
    script: object
    dies_at: int | None = None  # the first attempt ends just before it would train this step
    hosts: int = 1


def case(name, dies_at=None, hosts=1):
    return lambda script: CASES.setdefault(name, Case(script, dies_at, hosts))


class Dying(pl.Callback):
    """Ends the rank in the middle of a step, when it has gone on from its saves."""

    def on_before_optimizer_step(self, trainer, *_):
        if str(trainer.global_step + 1) == os.environ.get("DIES_AT"):
            trainer.strategy.barrier()
            os._exit(9)


def trainer(*callbacks, dies=True, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1, "max_epochs": 3}
    return pl.Trainer(callbacks=[*callbacks, *([Dying()] if dies else [])], **quiet | settings)


def fit(*callbacks, validates=False, model=None, workers=0, **settings):
    model, fitting = model or Net(), trainer(*callbacks, **settings)
    fitting.fit(model, loader(num_workers=workers), loader(False) if validates else None)
    return fitting, {"weights": digest(model), "trained": sorted(set(model.trained)), "step": fitting.global_step}


def every(steps, **settings):
    return Checkpoint(every_n_train_steps=steps, **settings)


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


for name, dies_at, hosts, script in [
    ("epoch_end", 7, 1, lambda: fit(model=Net(Settings()), validates=True)),
    ("mid_epoch", 8, 1, lambda: fit(every(3))),
    ("first_epoch_with_workers", 4, 1, lambda: fit(every(2), workers=1, max_epochs=2)),
    ("epoch_end_with_workers", 6, 2, lambda: fit(workers=1, max_epochs=2)),
    ("last_batch", 6, 1, lambda: fit(every(4))),
    ("last_batch_before_validation", 6, 2, lambda: fit(every(4), validates=True)),
    ("max_steps", 7, 1, lambda: fit(max_epochs=None, max_steps=11)),
    ("max_steps_with_validation", 8, 1, lambda: fit(every(3), validates=True, max_epochs=None, max_steps=11)),
    ("accumulation", 5, 1, lambda: fit(every(3), accumulate_grad_batches=2)),
    ("after_validation", 8, 1, lambda: fit(validates=True, val_check_interval=2)),
    ("mid_epoch_on_two_hosts", 8, 2, lambda: fit(every(3), validates=True, val_check_interval=2, logger=False)),
]:
    case(f"exact_{name}", dies_at, hosts)(lambda script=script: script()[1])


def tested_best(fitting, best):
    """Load the best checkpoint on every rank, in both of the usual ways."""
    model = Net.load_from_checkpoint(best.best_model_path)
    fitting.test(dataloaders=loader(False), ckpt_path="best", verbose=False)
    assert Path(best.best_model_path).is_relative_to(own_attempt().root)
    assert digest(model) == digest(fitting.lightning_module)
    return {"best": Path(best.best_model_path).name, "best_weights": digest(model)}


@case("best_and_last", 15, hosts=2)
def _():
    fitting, result = fit(
        best := Checkpoint(monitor="val_loss", save_last=True), every(7), validates=True, max_epochs=5
    )
    Net.load_from_checkpoint(best.last_model_path)
    return result | tested_best(fitting, best) | {"last": Path(best.last_model_path).name}


@case("linked_last", 6, hosts=2)
def _():
    _, result = fit(last := Checkpoint("saved", save_last="link"))
    return result | {"files": files_in("saved"), "last": digest(Net.load_from_checkpoint(last.last_model_path))}


@case("best_with_only_weights", 15)
def _():
    best = Checkpoint("saved", "best", monitor="val_loss", save_weights_only=True)
    fitting, result = fit(best, every(3, dirpath="saved"), validates=True, max_epochs=5)
    return result | tested_best(fitting, best)


@case("best_after_its_step_was_staged", 15)
def _():
    class Slow(Net):
        def on_validation_end(self):
            while self.global_step == 8 and 8 not in hardlinks.saved_steps(own_attempt()):
                time.sleep(0.01)

    best = Checkpoint(monitor="val_loss", filename="best")
    fitting, result = fit(best, every(4), validates=True, max_epochs=5, model=Slow())
    return result | tested_best(fitting, best)


@case("sampler_with_a_position", 4)
def _():
    class Resuming(torch.utils.data.SequentialSampler):
        first = 4 * ("attempt-2" in os.getcwd())  # the rows of the two steps before the save

        def __iter__(self):
            return iter(range(self.first, len(self)))

        def load_state_dict(self, state):
            self.first = state["first"]

    model, rows = Net(), loader().dataset
    trainer(every(2), max_epochs=1).fit(model, torch.utils.data.DataLoader(rows, 2, sampler=Resuming(rows)))
    return {"weights": digest(model), "trained": model.trained}


@case("only_weights", 7)
def _():
    return fit(Checkpoint(save_weights_only=True))[1]


@case("background", 8)
def _():
    """The write of step 6 does not end in the first attempt."""

    class Stuck(pl.plugins.io.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, **options):
            if checkpoint["global_step"] == 6 and "DIES_AT" in os.environ:
                Path(path).write_text("half")
                threading.Timer(1, os._exit, [9]).start()  # for a release whose saves podlaunch waits for
                threading.Event().wait()
            super().save_checkpoint(checkpoint, path, **options)

    return fit(every(3), plugins=[pl.plugins.io.AsyncCheckpointIO(Stuck())])[1]


@case("sharded", 15, hosts=2)
def _():
    from torch.distributed.fsdp import fully_shard

    class Sharded(Net):
        def configure_model(self):
            if not hasattr(self.layers, "unshard"):
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    best = Checkpoint("saved", monitor="val_loss", save_last=True)
    fitting, result = fit(best, validates=True, max_epochs=5, model=Sharded(), strategy=strategy)
    shards = files_in("saved/last.ckpt")
    fitting.test(dataloaders=loader(False), ckpt_path="best", verbose=False)
    return result | {"best_weights": digest(fitting.lightning_module), "files": files_in("saved"), "shards": shards}


@case("two_fits", 7)
def _():
    """The first fit stops early, and the second goes on from its best checkpoint."""
    stopping, best = pl.callbacks.EarlyStopping("val_loss", patience=1), Checkpoint(monitor="val_loss")
    _, first = fit(stopping, best, validates=True, max_epochs=6, dies=False)
    return fit(model=Net.load_from_checkpoint(best.best_model_path))[1] | {"first": first}


@case("tuner", 7, hosts=2)
def _():
    model, fitting = Net(), trainer()
    dies_at = os.environ.pop("DIES_AT", None)
    pl.tuner.Tuner(fitting).lr_find(model, loader(), num_training=3, update_attr=False)
    os.environ.update({"DIES_AT": dies_at} if dies_at else {})
    model.trained.clear()
    fitting.fit(model, loader())
    return {"trained": model.trained}


@case("tuner_as_a_callback", 7)
def _():
    finder = pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False)
    return fit(finder)[1]


@case("no_logs_and_own_final_save")
def _():
    class Silent(Net):
        def log(self, *_, **__):
            pass

    fitting, result = fit(model=Silent(), logger=False, enable_checkpointing=False, accumulate_grad_batches=2)
    fitting.save_checkpoint("final.ckpt")
    return result


@case("logs")
def _():
    return fit(logger=False, accumulate_grad_batches=2, validates=True)[1]


@case("own_done_files")
def _():
    """A script written for podlaunch's first release, which marks and loads its checkpoints itself."""

    class Marking(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.save_checkpoint(path := own_attempt().output / f"checkpoint-{trainer.global_step}/own.ckpt")
            path.with_name(".done").touch()

    return fit(Marking())[1]


@case("one_device_each", hosts=2)
def _():
    return {"ranks": [fit(devices=1, max_epochs=1)[0].world_size for _ in range(2)]}


@case("one_device_for_testing", hosts=2)
def _():
    return {"ranks": [fit(max_epochs=1)[0].world_size, trainer(devices=1).world_size]}


@case("predicting", hosts=2)
def _():
    model = Net()
    model.predict_step = lambda batch, *_: len(batch[0])
    return {"predicted": sum(trainer().predict(model, rows := loader(False))), "rows": len(rows.dataset)}


@case("too_many_devices", hosts=2)
def _():
    return fit(devices=8)[1]


class Pickling(pl.Callback):
    """Pickles the callbacks, as a loader does that spawns its workers and has a method of the data module."""

    def on_train_start(self, trainer, _):
        self.copied = len(pickle.loads(pickle.dumps(trainer.callbacks)))


@case("pickled")
def _():
    fit(pickling := Pickling(), max_epochs=1)
    return {"copied": pickling.copied}


@case("fabric", 6, hosts=2)
def _():
    name = "lightning.fabric" if pl.__name__.startswith("lightning.") else "lightning_fabric"
    (fabric := importlib.import_module(name).Fabric()).launch()
    model = torch.nn.Linear(2, 2)
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    state, trained = {"model": model, "optimizer": optimizer, "done": 0}, []
    if saved := sorted(Path("out").glob("step-*/state.pth")):
        fabric.load(saved[-1], state)
    while state["done"] < 8:
        optimizer.zero_grad()
        fabric.backward(loss := model(torch.full((2,), state["done"] + 0.5 * fabric.global_rank)).square().sum())
        if str(state["done"] + 1) == os.environ.get("DIES_AT"):
            os._exit(9)
        optimizer.step()
        trained.append(state["done"])
        state["done"] += 1
        fabric.log("loss", loss)
        if state["done"] % 2 == 0:
            fabric.save(f"out/step-{state['done']}/state.pth", state)
    fabric.load("out/step-8/state.pth", state)
    return {"weights": digest(model), "trained": trained}


if not hasattr(pl.strategies, "ModelParallelStrategy"):
    # Such a release shards only on GPUs, and repeats a validation after which it saved, which draws a random number.
    del CASES["sharded"], CASES["exact_after_validation"]


def run_rank(case, folder, variables):
    signal.alarm(300)  # so that a rank that hangs fails its case, and is not left behind
    os.environ.update(variables)
    os.chdir(folder.code)
    with open(folder.log, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        startup.install()
        pl.seed_everything(1)
        result = case.script()
    except BaseException as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    (folder.root / "result.json").write_text(json.dumps(result))
    os._exit(0)


def run_attempt(case, root, number, dies_at, earlier):
    """Run one attempt on every host, and return its folders."""
    folders = [HostFolders(root / f"host-{host}", root, "").attempt("r", host, number) for host in range(case.hosts)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    ranks = set()
    for host, folder in enumerate(folders):
        folder.code.mkdir(parents=True)
        folder.output.mkdir()
        variables = {"LAUNCH_ATTEMPT_DIR": folder.root, "LAUNCH_METRICS": folder.metrics, "RANKS": case.hosts}
        variables |= {"LAUNCH_WORKER": host, "LAUNCH_NUM_WORKERS": case.hosts, "LAUNCH_RANKS_MUST_JOIN": 1}
        variables |= {"RANK": host, "WORLD_SIZE": case.hosts, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port} | ({"DIES_AT": dies_at} if dies_at else {})
        if earlier:
            restore(earlier, host, folder)
        if not (pid := os.fork()):
            run_rank(case, folder, {name: str(value) for name, value in variables.items()})
        ranks.add(pid)
    agents = [named_saves.NamedSaves(folder) for folder in folders]
    while ranks:
        time.sleep(0.03)
        ranks -= {os.waitpid(-1, os.WNOHANG)[0]}
        for agent in agents:
            agent.sweep(None if ranks else "failed" if dies_at else "succeeded")
    return folders


def committed(folders):
    return sorted(set.intersection(*(set(folder.staged_steps()) for folder in folders)))


def restore(earlier, host, folder):
    """Give a host the checkpoints that outlast `keep`, each with the files of all hosts."""
    origins = {step: hardlinks.save_of(earlier[0], step).origin for step in committed(earlier)}
    restored = []
    for step in sorted(stages.lasting_steps(origins)):
        for part in (*earlier, earlier[host]):
            shutil.copytree(part.sealed_step(step), folder.restored(step), dirs_exist_ok=True)
        own = hardlinks.stamps_of(earlier[host].sealed_step(step))
        restored.append(
            stages.Restored(step, origins[step], [*hardlinks.stamps_of(folder.restored(step)).keys() - own])
        )
    records.save(folder.resume, stages.Resume(restored))
    put_back.put_back(folder)


def describe(folders):
    first = folders[0]
    results = [path for folder in folders if (path := folder.root / "result.json").exists()]
    return {
        "ranks": [json.loads(path.read_text()) for path in results],
        "committed": committed(folders),
        "metrics": list(map(json.loads, first.metrics.read_text().splitlines())) if first.metrics.exists() else [],
        "warnings": [warning for folder in folders for warning in hardlinks.new_warnings(folder, set())],
        "model": sorted(name for folder in folders for name in final_model.sources(folder)),
        "model_step": next(
            (torch.load(path, weights_only=False).get("global_step") for path in model_files(first)), None
        ),
    }


def model_files(folder):
    return [path for name, path in final_model.sources(folder).items() if name == "model.ckpt"]


def main(root, *chosen):
    named_saves.QUIET_SECONDS = 0.3
    results = {}
    for name in chosen or CASES:
        case, attempts = CASES[name], {}
        attempts["unbroken"] = run_attempt(case, Path(root, name, "unbroken"), 1, None, None)
        if case.dies_at:
            attempts["killed"] = run_attempt(case, Path(root, name), 1, case.dies_at, None)
            attempts["resumed"] = run_attempt(case, Path(root, name), 2, None, attempts["killed"])
        results[name] = {kind: describe(folders) for kind, folders in attempts.items()}
    Path(root, "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
