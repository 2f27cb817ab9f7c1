import json

import pytest

from support.training import run_python

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1800)]


def test_a_rehearsal_shrinks_the_class_that_the_script_loads_and_not_the_one_that_the_config_names(tiny, tmp_path):
    program = f"""
import transformers
from podlaunch_payload.train.patches import rehearsal
rehearsal.patch_models(transformers.modeling_utils)
transformers.AutoModelForSequenceClassification.from_pretrained({str(tiny.model)!r})
"""
    run_python(tiny.python, "-c", program, env={"LAUNCH_ATTEMPT_DIR": str(tmp_path / "attempt-1")})
    (weights,) = tmp_path.glob("miniatures/*/model.safetensors")
    assert json.loads(weights.with_name("config.json").read_text())["architectures"] == [
        "LlamaForSequenceClassification"
    ]
