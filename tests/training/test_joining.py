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
