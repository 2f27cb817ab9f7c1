"""Runs small loops one after another in this process, each as the job of its own attempt folder below argv[1]."""

import contextlib
import os
import sys
import threading
import traceback
from pathlib import Path

import accelerate
import peft
import torch
import torch.distributed.checkpoint as checkpoint
import transformers
from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.state_dict import get_state_dict

from podlaunch_payload import records
from podlaunch_payload.agent.layout import own_attempt
from podlaunch_payload.store.stages import Named, Origin, Restored, Resume
from podlaunch_payload.train.frameworks import loop

CASES = []
case = CASES.append


def language_model():
    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def loss_of(model):
    tokens = torch.tensor([[1, 2, 3]])
    return model(tokens, labels=tokens).loss


class Accelerated:
    def __init__(self, model=None, **settings):
        self.accelerator, model = accelerate.Accelerator(**settings), model or language_model()
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))

    def train(self, batches):
        for _ in range(batches):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(loss_of(self.model))
                self.optimizer.step()
        return self


def plain_steps(count, *optimizers):
    optimizers = optimizers or [torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)]
    for _ in range(count):
        for optimizer in optimizers:
            optimizer.step()


STATE = {"weight": torch.ones(2)}


@case
def accumulation():
    run = Accelerated(gradient_accumulation_steps=3)
    for epoch in range(2):
        run.train(6).accelerator.save_state(f"epoch_{epoch}")


@case
def random_state():
    accelerator = Accelerated().train(1).accelerator
    accelerator.save_state("state")
    drawn = torch.rand(1)
    accelerator.load_state("state")
    assert torch.rand(1) == drawn


@case
def no_optimizer():
    accelerator = accelerate.Accelerator()
    accelerator.prepare(torch.nn.Linear(2, 2))
    for name in ("epoch_0", "epoch_1", "step_10"):
        accelerator.save_state(name)


@case
def failed_save():
    run = Accelerated().train(1)
    run.accelerator.register_save_state_pre_hook(lambda *_: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        run.accelerator.save_state("broken")


@case
def logged():
    run = Accelerated().train(2)
    values = {"train_loss": torch.tensor(1.5), "val": {"loss": 2.5}, "picture": torch.ones(3, 3), "text": "hello"}
    run.accelerator.log(values, step=2)
    run.train(1).accelerator.log({"lr": float("nan")}, step=3000)


@case
def own_metrics():
    run = Accelerated().train(1)
    with open(os.environ["LAUNCH_METRICS"], "a") as file:
        file.write('{"step": 1, "loss": 1.0}\n')
    run.accelerator.log({"loss": 1.0})


@case
def model_above_checkpoints():
    run = Accelerated().train(1)
    run.accelerator.save_state("out/step_1")
    run.model.save_pretrained("out")
    for name in ("tokenizer.json", "optimizer.bin", "all_results.json"):
        Path("out", name).write_text("{}")


@case
def adapter_in_a_checkpoint():
    run = Accelerated(peft.get_peft_model(language_model(), peft.LoraConfig(r=1, fan_in_fan_out=True))).train(1)
    run.accelerator.save_state("out")
    run.model.save_pretrained("out")


@case
def merged_adapter():
    run = Accelerated(peft.get_peft_model(language_model(), peft.LoraConfig(r=1, fan_in_fan_out=True))).train(1)
    run.model.merge_and_unload().save_pretrained("merged")


@case
def models_that_are_not_final():
    run = Accelerated().train(1)
    run.model.save_pretrained("early")
    run.train(1)
    language_model().save_pretrained("teacher")
    run.accelerator.register_save_state_pre_hook(lambda models, _, folder: models[0].save_pretrained(folder))
    run.accelerator.save_state("state")


@case
def model_in_the_output_folder():
    run = Accelerated().train(1)
    Path(os.environ["LAUNCH_OUTPUT_DIR"], "model").mkdir()
    Path(os.environ["LAUNCH_OUTPUT_DIR"], "model/mine.txt").touch()
    run.model.save_pretrained("out")


@case
def diverged_model():
    run = Accelerated().train(1)
    run.model.lm_head.weight.data.fill_(float("nan"))
    run.accelerator.save_model(run.model, "out")


@case
def every_way_to_save():
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    plain_steps(1, optimizer)
    checkpoint.save(STATE, checkpoint_id="by-id")
    plain_steps(2, optimizer)
    checkpoint.save(STATE, storage_writer=checkpoint.FileSystemWriter("by-writer"))
    plain_steps(1, optimizer)
    checkpoint.save_state_dict(STATE, checkpoint.FileSystemWriter("deprecated"), no_dist=True)
    plain_steps(1, optimizer)
    checkpoint.async_save(STATE, checkpoint_id="in-background").result()
    plain_steps(1, optimizer)
    checkpoint.save(STATE, checkpoint_id="memory://bucket/by-url")
    checkpoint.save(STATE, storage_writer=FsspecWriter("memory://bucket/by-writer"))


@case
def two_optimizers():
    networks = [torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)]
    optimizers = [torch.optim.AdamW(network.parameters()) for network in networks]
    for network, optimizer in zip(networks, optimizers, strict=True):
        get_state_dict(network, optimizer)
    plain_steps(3, *optimizers)
    checkpoint.save(STATE, checkpoint_id="both")


@case
def shown_step():
    plain_steps(2)
    checkpoint.save(STATE, checkpoint_id="state")


@case
def failed_background_save():
    class FullDisk(checkpoint.FileSystemWriter):
        def finish(self, *_, **__):
            raise OSError("no space left")

    plain_steps(1)
    assert checkpoint.async_save(STATE, storage_writer=FullDisk("broken")).exception()


@case
def own_thread():
    plain_steps(3)
    thread = threading.Thread(target=lambda: checkpoint.save(STATE, checkpoint_id="step-2"))
    thread.start()
    thread.join()


def put_back(**steps):
    """Leave the folder as an agent does that has put back these saves, each with its step."""
    with loop.unobserved():
        for name in steps:
            checkpoint.save(STATE, checkpoint_id=name)
    origins = {step: Origin(named=Named(loop.DISTRIBUTED_CHECKPOINT, [name])) for name, step in steps.items()}
    records.save(own_attempt().resume, Resume([Restored(step, origin) for step, origin in origins.items()]))


def step_load_and_save(name):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    optimizer.step()
    checkpoint.load(STATE, checkpoint_id=name)
    plain_steps(4, optimizer)
    checkpoint.save(STATE, checkpoint_id="next")


@case
def resumed_from_an_earlier_save():
    put_back(last=10, best=15)
    step_load_and_save("last")


@case
def loaded_something_else():
    put_back(last=10)
    with loop.unobserved():
        checkpoint.save(STATE, checkpoint_id="pretrained")
    step_load_and_save("pretrained")


@case
def no_framework():
    model = language_model()
    plain_steps(2, torch.optim.SGD(model.parameters(), lr=0.1))
    model.save_pretrained("out")


@case
def compiled_optimizer():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    torch.compile(optimizer.step, backend="eager")()
    checkpoint.save(STATE, checkpoint_id="step-1")


@case
def trainer():  # the last, since the process is the Trainer's from then on
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
    accelerator = transformers.Trainer(language_model(), arguments).accelerator
    plain_steps(1)
    accelerator.save_state("state")
    accelerator.log({"loss": 1.0})


for function in CASES:
    root = Path(sys.argv[1], function.__name__, "attempt-1")
    for name in ("code", "output"):
        (root / name).mkdir(parents=True)
    os.chdir(root / "code")
    os.environ |= {"LAUNCH_ATTEMPT_DIR": str(root), "LAUNCH_OUTPUT_DIR": str(root / "output")}
    os.environ["LAUNCH_METRICS"] = str(root / "metrics.jsonl")
    (root / "code-at-start.json").write_text("{}")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    try:
        function()
    except Exception:
        (root / "error").write_text(traceback.format_exc())
