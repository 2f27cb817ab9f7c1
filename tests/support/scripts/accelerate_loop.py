"""A loop on accelerate that knows nothing of podlaunch. It makes 8 steps of two batches each, and saves every second.

Attempt A waits before step STOPS[A], and its last rank is then killed.
"""

import argparse

import accelerate
import torch
from kit import ATTEMPT, Path, os, pause, signal, tell

parser = argparse.ArgumentParser()
parser.add_argument("--layout", choices=["fixed", "steps", "automatic", "main-only"])
parser.add_argument("--resume")
parser.add_argument("--stops", type=int, nargs="*", default=[])
parser.add_argument("--zero", type=int)
options = parser.parse_args()

is_automatic = options.layout == "automatic"
accelerator = accelerate.Accelerator(
    gradient_accumulation_steps=2,
    project_config=accelerate.utils.ProjectConfiguration(
        "out", automatic_checkpoint_naming=is_automatic, total_limit=2
    ),
    deepspeed_plugin=options.zero
    and accelerate.DeepSpeedPlugin(zero_stage=options.zero, gradient_accumulation_steps=2),
)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
loader = torch.utils.data.DataLoader(torch.rand(16 * accelerator.num_processes, 4))
accelerator.register_for_checkpointing(schedule)  # it also counts the steps
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

if options.resume or (is_automatic and Path("out/checkpoints").exists()):
    accelerator.load_state(options.resume)
tell(f"start-{ATTEMPT}-{accelerator.process_index}", schedule.last_epoch)

for batch in accelerator.skip_first_batches(loader, 2 * schedule.last_epoch):
    with accelerator.accumulate(model):
        loss = (model(batch) - batch.sum()).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if not accelerator.sync_gradients:
        if options.stops[ATTEMPT - 1 : ATTEMPT] == [schedule.last_epoch + 1]:
            pause(f"kill-{ATTEMPT}")
            os.kill(os.getpid(), signal.SIGKILL) if accelerator.is_last_process else pause()
        continue
    schedule.step()
    step = schedule.last_epoch
    accelerator.log({"train/loss": loss}, step=step)
    if step % 2 == 0 and (options.layout != "main-only" or accelerator.is_main_process):
        accelerator.save_state("out/state" if options.layout == "fixed" else f"out/step_{step}")

accelerator.wait_for_everyone()
accelerator.save_model(model, "out")
tell(f"kept-{accelerator.process_index}", sorted(path.name for path in Path("out/checkpoints").glob("*")))
