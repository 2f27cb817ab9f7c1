"""Writes a tiny Gemma's config and tokenizer, and some text to train on, into the working folder.

Gemma-EasyLM always loads `google/gemma-7b`, and transformers takes a folder of that name before the Hub's model.
"""

import json
from pathlib import Path

SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"}
VOCABULARY = [*SPECIAL.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
FILES = {
    "config.json": {
        "model_type": "gemma",
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "max_position_embeddings": 32,  # its model takes only rows of exactly this length
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL},
    "tokenizer.json": {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "ByteFallback"},
        "model": {
            "type": "BPE",
            "vocab": {token: number for number, token in enumerate(VOCABULARY)},
            "merges": [],
            "byte_fallback": True,
        },
    },
}


def main() -> None:
    model = Path("google/gemma-7b")
    model.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (model / name).write_text(json.dumps(content))
    rows = ({"text": f"{left} times {right} is {left * right}."} for left in range(40) for right in range(40))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
