# alfworld-7b on six GPUs of 80 GB that all sample and then all train.
extends: alfworld-7b
run:
  shared_gpu: true
rollout:
  workers: 6
  gpus: 0.6
  concurrency: 64
  vllm: {gpu_memory_utilization: 0.5}
estimator:
  gpus: 0.1
learner:
  ranks: 6
  gpus: 0.3
