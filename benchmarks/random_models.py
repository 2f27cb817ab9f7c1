"""A job's script that saves models with random weights, for `memory.py`. They all get SmolLM2's tokenizer.

They are narrow, so that they compute quickly, and have the wide vocabularies of their families.
"""

import os
from pathlib import Path
from typing import Any

import torch
import transformers


def _sizes(hidden: int, inner: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": inner}
    return widths | {"num_hidden_layers": layers, "num_attention_heads": heads} | others


_QWEN = {"model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 64, "tie_word_embeddings": True}
_GEMMA = {"model_type": "gemma3_text", "num_key_value_heads": 4, "head_dim": 128, "sliding_window": 128}
CONFIGS = {
    "qwen3-84M": _sizes(384, 1536, 12, 6, **_QWEN),
    "qwen3-238M": _sizes(896, 2560, 12, 12, **_QWEN),
    "gemma3-83M": _sizes(256, 1024, 12, 4, **_GEMMA),
    "gemma3-185M": _sizes(512, 2048, 12, 4, **_GEMMA),
    "neox-64M": _sizes(384, 1536, 14, 6, model_type="gpt_neox"),
    "neox-254M": _sizes(1024, 4096, 12, 8, model_type="gpt_neox"),
    # Its keys and values are four times as wide as its hidden state, which makes a large cache.
    "llama-60M": _sizes(256, 512, 24, 8, model_type="llama", head_dim=128, vocab_size=49152),
}

tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["TOKENIZER"])
special = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
for name, fields in CONFIGS.items():
    config, folder = transformers.AutoConfig.for_model(**fields, **special), Path(os.environ["MODELS"], name)
    transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
