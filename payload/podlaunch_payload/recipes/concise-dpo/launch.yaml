# Teaches a small chat model to prefer a short answer to a padded one. Run it with `launch run concise-dpo`.
name: concise-dpo
engine: torchrun
checkpoints:
  keep: 2

train:
  objective: dpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: data.jsonl      # model-written rows of prompt, chosen and rejected; put your own here
    eval: 12              # pairs held out for evaluation
  method: lora
  args:                   # any field of trl's DPOConfig
    max_steps: 12
    learning_rate: 1e-3
    loss_type: [sigmoid, sft]   # the second also makes the chosen answers likelier in themselves
    beta: 0.1             # higher keeps the model closer to the one it started as
    per_device_train_batch_size: 2
    per_device_eval_batch_size: 2
    max_length: 256
    logging_steps: 1
    save_steps: 6
    eval_on_start: true
  ask:
    - What is the capital of Italy?
