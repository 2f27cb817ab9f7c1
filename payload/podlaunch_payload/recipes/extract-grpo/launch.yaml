# Teaches a small chat model to answer with only the fact that is asked for. Run it with `launch run extract-grpo`.
name: extract-grpo
engine: torchrun
checkpoints:
  keep: 2

train:
  objective: grpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    path: data.jsonl      # model-written prompts, each with the `answer` that the rewards compare with
    eval: 32              # prompts held out for evaluation
  rewards: [rewards.py:exact, rewards.py:overlap]
  method: lora
  lora: {dropout: 0}      # dropout would also apply while the model generates
  args:                   # any field of trl's GRPOConfig
    max_steps: 20
    learning_rate: 1e-3
    per_device_train_batch_size: 8    # completions, not prompts
    num_generations: 4                # completions of each prompt, which are compared with each other
    num_generations_eval: 1
    max_completion_length: 12
    temperature: 0.7
    logging_steps: 1
    save_steps: 10
    eval_on_start: true
  ask:
    - The ferry to Naples leaves on Friday with 40 crates of lemons. Which day? Answer in one word.
