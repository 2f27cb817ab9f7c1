"""Counting a model's parameters from its config."""

import dataclasses

import pytest

from podlaunch.sizing import configs
from podlaunch.sizing.counting import shape_of
from podlaunch.sizing.model_shape import UncountableError
from support.models import GEMMA, GPT2_2B, LLAMA_8B, LLAMA_70B


@pytest.mark.parametrize(
    ("config", "parameters", "text"),
    [
        (LLAMA_70B, 70_553_706_496, None),
        (LLAMA_8B, 8_030_261_248, None),
        (GEMMA, 4_300_079_472, 3_880_263_168),
        (GPT2_2B, 2_196_691_968, None),
        ({"model_type": "mixtral"}, 46_702_792_704, None),
    ],
)
def test_published_counts(config, parameters, text):
    model = shape_of(config)
    assert (model.parameters, model.text_parameters) == (parameters, text or parameters)


def test_a_token_meets_only_its_experts():
    assert shape_of({"model_type": "mixtral"}).active_parameters == 12_879_925_248


def test_changes_overrule_the_config_under_either_name():
    small = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12}
    changes = {"hidden_size": 3072, "n_head": 24, "num_hidden_layers": 18}
    assert shape_of(small, changes).parameters == shape_of(GPT2_2B).parameters


def test_the_defaults_are_those_of_transformers():
    from transformers import CONFIG_MAPPING  # slow to import

    for model_type, ours in configs.defaults().items():
        theirs = {field.name: field.default for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
        assert ours == {name: theirs[name] for name in ours}, model_type


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (LLAMA_8B | {"model_type": "mamba"}, "the architecture 'mamba'"),
        ({"hidden_size": 8}, "without a model_type"),
        (LLAMA_8B | {"hidden_size": "4096"}, "'4096' for hidden_size"),
        (LLAMA_8B | {"num_attention_heads": 0}, "0 for num_attention_heads"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, "for num_hidden_layers"),
        (LLAMA_8B | {"architectures": ["LlamaForSequenceClassification"]}, "not a language model"),
        (GEMMA | {"vision_config": {"model_type": "vit"}}, "'vit'"),
        (GPT2_2B | {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_cannot_be_counted_is_not_guessed(config, said):
    with pytest.raises(UncountableError, match=said):
        shape_of(config)
