"""Prints what becomes of adapters on a tiny model in the cases that need no training."""

import json
import sys
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from trl.trainer.utils import add_fused_lm_head

from podlaunch_payload.train import lora
from podlaunch_payload.train.tasks import merge


def tied_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes))


def stored_head(folder):
    """Merge trained rows into a tied model whose file also has the head, as the small Qwen3 models' files do."""
    model = tied_model()
    model.save_pretrained(folder / "base")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "base/model.safetensors", metadata={"format": "pt"})
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[5, 6]))
    for name, weight in adapted.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data.fill_(3)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    merge.merge(folder / "adapter", folder / "base", folder / "merged", False)
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder / "merged")
    head = merged.lm_head.weight
    return {"is tied": head is merged.get_input_embeddings().weight, "has the rows": bool((head[5:7] == 3).all())}


def sixteen_bits():
    """Compute gradients with trl's loss under autocast, and generate without it, as trl's trainers do."""
    whole = ["embed_tokens", "lm_head", "norm", "mlp"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=whole, ensure_weight_tying=True)
    model = peft.get_peft_model(tied_model().bfloat16(), config)
    add_fused_lm_head(model.get_base_model())
    lora.widen_whole_modules(model)
    ids = torch.tensor([[3, 4, 5]])
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, labels=ids, fused_lm_head=True).loss
    loss.backward()
    return {
        "gradients": sorted({str(weight.grad.dtype) for weight in model.parameters() if weight.requires_grad}),
        "logits": str(model(ids).logits.dtype),
        "is tied": model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        "generated": model.generate(input_ids=ids, min_new_tokens=2, max_new_tokens=2).shape[1],
    }


print(json.dumps({"stored head": stored_head(Path(sys.argv[1])), "16 bits": sixteen_bits()}))
