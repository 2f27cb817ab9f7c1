# LLaMA-Factory teaches a vision-language model a format for its answers.
# A program drew the images, and the rows are model-written.
model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
template: qwen3_vl_nothink
output_dir: saves/signs

dataset: signs   # described in data/dataset_info.json
image_max_pixels: 262144
cutoff_len: 1024

stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
lora_dropout: 0.05
lora_target: all

num_train_epochs: 3
per_device_train_batch_size: 1
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 2
# bf16: true   # on GPUs

logging_steps: 1
save_steps: 5
plot_loss: true
report_to: none
