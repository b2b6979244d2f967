# The paper's ALFWorld run at 7B, on six GPUs of 80 GB.
# One samples, one scores, and four share the learner's 152 GB.
extends: alfworld-1.5b
run:
  keep_checkpoints: 1  # each takes 91 GB
model:
  name: Qwen/Qwen2.5-7B-Instruct
learner:
  ranks: 4
  gpus: 1
