# The paper's WebShop run at 7B, on six GPUs of 80 GB, as for alfworld-7b.
extends: webshop-1.5b
run:
  keep_checkpoints: 1  # each takes 91 GB
model:
  name: Qwen/Qwen2.5-7B-Instruct
learner:
  ranks: 4
  gpus: 1
