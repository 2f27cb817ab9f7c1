"""Prints what the real DeepSpeed makes of each configuration in a file: its settings, or null if it rejects it."""

import json
import sys
from pathlib import Path

from deepspeed.runtime.config import DeepSpeedConfig


def settings_of(config):
    try:
        parsed = DeepSpeedConfig({"train_batch_size": 1} | config)
    except Exception:
        return None
    zero = parsed.zero_config
    # DeepSpeed deletes a deprecated field once it has read it.
    current = [name for name, field in type(zero).model_fields.items() if not field.json_schema_extra]
    return repr([[getattr(zero, name) for name in current], parsed.bfloat16_config, parsed.float16_config])


print(json.dumps([settings_of(config) for config in json.loads(Path(sys.argv[1]).read_text())]))
