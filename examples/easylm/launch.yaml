# Gemma-EasyLM's own trainer, unchanged. This folder's files go into a checkout of it:
#
#   git clone https://github.com/Beomi/Gemma-EasyLM
#   git -C Gemma-EasyLM checkout 8c2c5e2b51dfa395891ff754d2d8cb406d1adea7
#   cp examples/easylm/* Gemma-EasyLM/
#   (cd Gemma-EasyLM && python3 tiny_gemma.py)
#   launch run Gemma-EasyLM --stack local
name: easylm
environment: easylm       # easylm-tpu on a TPU stack, and easylm-cpu on `local`
module: EasyLM.models.gemma.gemma_train
args:
  - --mesh_dim=1,-1,1
  - --dtype=fp32
  - --total_steps=600
  - --log_freq=50
  - --save_model_freq=200
  - --train_dataset.type=json
  - --train_dataset.text_processor.fields=text
  - --train_dataset.json_dataset.path=rows.jsonl
  - --train_dataset.json_dataset.seq_length=32
  - --train_dataset.json_dataset.batch_size=16
  - --optimizer.adamw_optimizer.lr=0.003
  - --optimizer.adamw_optimizer.lr_warmup_steps=20
  - --optimizer.adamw_optimizer.lr_decay_steps=600
  - --checkpointer.save_optimizer_state=True
  - --checkpointer.float_dtype=fp32     # the default, bf16, would round the weights and the optimizer at each restart
  - --logger.online=False
  - --logger.output_dir={output_dir}
  - --logger.experiment_id=gemma        # the folder of the saves; the default is a new name in each attempt
  - --logger.prefix_to_id=False
checkpoints:
  pattern:
    - "{output_dir}/gemma/streaming_train_state"
    - "{output_dir}/gemma/dataset.pkl"
    - "{output_dir}/gemma/metadata.pkl"
  done: streaming_train_state           # it is written last
  done_covers: all_hosts                # one host gathers the whole state, and writes it
  resume_args:
    - --load_checkpoint=trainstate::{checkpoint}
    - --load_dataset_state={output_dir}/gemma/dataset.pkl
limits:
  max_restarts: 3
