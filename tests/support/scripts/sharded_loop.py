"""A sharded loop on torch.distributed.checkpoint that knows nothing of podlaunch, and finds its newest save itself.

It makes 8 steps, and saves every second. In the first attempt, the save of step 4 never ends on the last rank, which is
then killed.
"""

import torch
import torch.distributed.checkpoint as checkpoint
from kit import ATTEMPT, Path, os, pause, signal, sys, tell
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard


class StuckWriter(checkpoint.FileSystemWriter):
    def write_data(self, *args):
        written = super().write_data(*args)
        tell("stuck")
        pause()
        return written


def state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": torch.tensor(step)}


if __name__ == "__main__":  # a process that saves in the background imports this file
    mode, stops = sys.argv[1], ATTEMPT == 1 and "--stop" in sys.argv
    torch.distributed.init_process_group("gloo")
    rank, saving_group = torch.distributed.get_rank(), torch.distributed.new_group(backend="gloo")
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2)))
    optimizer, step, upload = torch.optim.AdamW(model.parameters(), lr=0.01), 0, None

    loaded = state()
    if whole := sorted(path.parent for path in Path("checkpoint").glob("step-*/.metadata")):
        checkpoint.load(loaded, checkpoint_id=whole[-1])
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    step = int(loaded["step"])
    tell(f"start-{ATTEMPT}-{rank}", step)

    while step < 8:
        step += 1
        model(torch.full([4], float(step + rank))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if stops and step == 5:
            tell(f"went-on-{rank}")
            pause("kill")
            os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else pause()
        if step % 2:
            continue
        folder = f"checkpoint/step-{step}"
        if upload:
            upload.result()
        target = (
            {"storage_writer": StuckWriter(folder)} if stops and (step, rank) == (4, 1) else {"checkpoint_id": folder}
        )
        kind = AsyncCheckpointerType(mode)
        upload = checkpoint.async_save(state(), **target, process_group=saving_group, async_checkpointer_type=kind)
    upload.result()
    tell(f"weights-{rank}", [weight.full_tensor().tolist() for weight in model.parameters()])
    torch.distributed.destroy_process_group()
