"""Writes a tiny random Llama and a tiny random Qwen3-VL, with a tokenizer of single bytes and ChatML's markers."""

import os
from pathlib import Path

import tokenizers
import transformers

OUTPUT = Path(os.environ["LAUNCH_OUTPUT_DIR"])
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MARKERS = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]

backend = tokenizers.Tokenizer(tokenizers.models.BPE())
backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
backend.decoder = tokenizers.decoders.ByteLevel()
alphabet, special = tokenizers.pre_tokenizers.ByteLevel.alphabet(), [f"<|{name}|>" for name in MARKERS]
backend.train_from_iterator([], tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special))
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHATML
)

transformers.set_seed(0)
size = {"hidden_size": 32, "intermediate_size": 64}
decoder = size | {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "num_attention_heads": 2}
decoder |= {"num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": MARKERS.index("im_end")}
transformers.LlamaForCausalLM(transformers.LlamaConfig(**decoder)).save_pretrained(OUTPUT / "text")
tokenizer.save_pretrained(OUTPUT / "text")

rotary = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
config = transformers.Qwen3VLConfig(
    text_config=decoder | {"head_dim": 16, "rope_parameters": rotary},
    vision_config=size | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]},
    vision_start_token_id=MARKERS.index("vision_start"),
    vision_end_token_id=MARKERS.index("vision_end"),
    image_token_id=MARKERS.index("image_pad"),
    video_token_id=MARKERS.index("video_pad"),
)
transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(OUTPUT / "vision")
images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 64 * 64, "longest_edge": 128 * 128})
processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), chat_template=CHATML)
processor.save_pretrained(OUTPUT / "vision")
