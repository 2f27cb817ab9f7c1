# An ordinary LLaMA-Factory config. The rows, about a made-up bicycle workshop, are model-written.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
template: smollm2
output_dir: saves/workshop

dataset: workshop   # described in data/dataset_info.json
cutoff_len: 256

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_dropout: 0.05
lora_target: all

num_train_epochs: 3
per_device_train_batch_size: 1
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 2
# bf16: true   # on GPUs

logging_steps: 1
save_steps: 5
plot_loss: true
report_to: none
