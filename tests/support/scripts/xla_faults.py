"""`MODELS PROBE...`: shows each fault of the stock libraries that podlaunch fixes. Prints which are still there."""

import json
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

OVER_SPMD = sys.argv[2] == "spmd"
if OVER_SPMD:
    xr.use_spmd()

import transformers  # noqa: E402
from transformers import masking_utils  # noqa: E402

ROWS = [{"input_ids": torch.arange(2, 10), "labels": torch.arange(2, 10)}] * 8


def load(name, **more):
    return transformers.AutoModelForCausalLM.from_pretrained(Path(sys.argv[1], name), **{"use_kernels": False} | more)


def trainer(name="llama", **more):
    fsdp = {"fsdp": True, "fsdp_config": {"xla": True, "xla_fsdp_v2": OVER_SPMD}}
    args = transformers.TrainingArguments(tempfile.mkdtemp(dir="."), max_steps=1, **fsdp | more)
    return transformers.Trainer(load(name), args, train_dataset=ROWS)


def wrapped(name="llama"):
    made = trainer(name)
    made.model = made.model_wrapped = made._wrap_model(made.model)
    return made


def raises(action, words):
    try:
        action()
    except Exception as error:
        print(repr(error), file=sys.stderr)
        return words in str(error)
    return False


def disable_hub_kernels():
    return raises(lambda: load("llama", use_kernels=None).to("xla").train(), "Unsupported device type 'xla'")


def create_optimizer_after_wrapping():
    made = trainer()
    raises(lambda: made._prepare_for_training(1, made.get_train_dataloader(), None), "")
    gpt2 = wrapped("gpt2")
    return made.optimizer is None and any("ln_1" in name for name in gpt2.get_decay_parameter_names(gpt2.model))


def keep_shard_gradients_apart():
    made = wrapped()
    made.accelerator.prepare(made.create_optimizer())
    for shard in made.model.parameters():
        shard.grad = torch.zeros_like(shard)
    with mock.patch.object(xm, "all_reduce") as all_reduce:
        made._clip_grad_norm(made.model)
    return all_reduce.called and len(all_reduce.call_args.args[1]) == len(list(made.model.parameters()))


def checkpoint_through_fsdp():
    model = load("llama").to("xla").train()
    model.activation_checkpointing_enable()
    return raises(lambda: model(ROWS[0]["input_ids"][None].to("xla"), use_cache=False), "xla")


recompute_with_xla = checkpoint_through_fsdp  # the same fault, in a model that is not sharded


def unfuse_adamw():
    made = wrapped()
    for shard in made.model.parameters():
        shard.grad = torch.zeros_like(shard)
    return raises(made.create_optimizer().step, "`fused=True` requires")


def turn_cache_off():
    return trainer("gemma3").model.config.text_config.use_cache


def build_masks_without_reading():
    return masking_utils.find_packed_sequence_indices(torch.arange(4)[None].to("xla")) is None


def seed_step():
    saved = xm.get_rng_state()
    torch_xla.sync()
    moved = xm.get_rng_state()
    transformers.set_seed(1)
    return saved != moved == xm.get_rng_state()


def build_models_one_at_a_time():
    with mock.patch.object(torch, "set_default_dtype", wraps=torch.set_default_dtype) as for_the_process:
        load("llama", dtype=torch.bfloat16)
    return for_the_process.called


def recompute_in_each_thread():
    from torch_xla.utils import checkpoint

    setter = threading.Thread(target=setattr, args=(checkpoint.chkpt_status, "in_chkpt_bwd", True))
    setter.start()
    setter.join()
    is_shared, checkpoint.chkpt_status.in_chkpt_bwd = checkpoint.chkpt_status.in_chkpt_bwd, False
    return is_shared


def start_from_the_same_weights():
    made = trainer(fsdp=None, fsdp_config=None)
    with mock.patch.object(xm, "collective_broadcast") as broadcast, mock.patch.object(xr, "world_size", lambda: 2):
        made._prepare_for_training(1, made.get_train_dataloader(), None)
    return not broadcast.called


def keep_tied_weights():
    model = wrapped().model
    return model.lm_head.weight is not model.get_input_embeddings().weight


def shard_resumed_batches():
    made = trainer()
    loader = transformers.trainer.tpu_spmd_dataloader(made.get_train_dataloader())
    return "input_sharding" not in made.get_resumed_dataloader(loader, 1)._parallel_loader_kwargs


def report_from_worker_0_only():
    with mock.patch.object(xr, "process_index", return_value=1):
        return trainer().is_world_process_zero()


def copy_to_cpu():
    weight = next(wrapped().model.parameters())
    counts = [
        weight.detach().clone().cpu() is None or torch_xla.debug.metrics.metric_data("CompileTime")[0] for _ in "abc"
    ]
    return counts[2] > counts[1]


def saving():
    made = wrapped()
    made.save_model("stock")
    return any("_orig_module" in name for name in torch.load("stock/pytorch_model.bin"))


print(json.dumps({name: bool(globals()[name]()) for name in sys.argv[3:]}))
