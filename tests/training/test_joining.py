"""Ranks train one model together, or the job fails."""

import pytest

pytestmark = [pytest.mark.timeout(900), pytest.mark.heavy]

ONE_STEP = """
import torch
torch.manual_seed(WORKER)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=1)
{joining}
model(torch.rand(2)).sum().backward()
optimizer.step()
tell(f"weights-{{WORKER}}", [parameter.tolist() for parameter in model.parameters()])
"""
ACCELERATE = "import accelerate; model, optimizer = accelerate.Accelerator().prepare(model, optimizer)"


@pytest.mark.parametrize("engine", ["torchrun", pytest.param("plain", marks=pytest.mark.long)])
def test_a_plain_accelerator_joins_the_ranks_on_processors(launch, engine):
    launch.job(ONE_STEP.format(joining=ACCELERATE), engine=engine, environment="cpu")
    launch("run")
    assert launch.heard("weights-0") == launch.heard("weights-1")


@pytest.mark.parametrize("engine", ["torchrun", pytest.param("deepspeed", marks=pytest.mark.long)])
def test_ranks_that_would_train_alone_fail_with_the_reason(launch, engine):
    launch.job(ONE_STEP.format(joining=""), engine=engine, environment="cpu")
    assert "the job's 2 ranks never joined" in launch("run", expect=1).stderr


@pytest.mark.long
@pytest.mark.parametrize(("engine", "joining"), [("plain", ""), ("torchrun", "os.environ['WORLD_SIZE'] = '1'")])
def test_ranks_may_train_apart_on_purpose(launch, engine, joining):
    launch.job(ONE_STEP.format(joining=joining), engine=engine, environment="cpu")
    launch("run")
    assert launch.heard("weights-0") != launch.heard("weights-1")


def test_a_rank_without_a_trainer_is_not_aborted_at_exit_by_a_gloo_thread(tiny):
    program = """
import sys, time
from podlaunch_payload import startup
startup.install()
import torch
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
# Keep the GIL until the exit, so that gloo's thread is still waiting for it to free the tensor.
sys.setswitchinterval(0.1)
torch.distributed.all_reduce(torch.ones(1_000_000), async_op=True)
end = time.monotonic() + 0.05
while time.monotonic() < end:
    pass
"""
    assert "terminate called" not in tiny.run("-c", program).stderr
