# An ordinary Axolotl config. The rows, about a made-up bicycle workshop, are model-written.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: ./outputs/workshop

datasets:
  - path: workshop.jsonl
    type: chat_template
sequence_len: 256

adapter: lora
lora_r: 16
lora_alpha: 32
lora_dropout: 0.05
lora_target_linear: true

num_epochs: 3
micro_batch_size: 1
gradient_accumulation_steps: 1
optimizer: adamw_torch
learning_rate: 0.001
lr_scheduler: cosine
warmup_ratio: 0.1
bf16: auto
attn_implementation: sdpa

logging_steps: 1
saves_per_epoch: 2
