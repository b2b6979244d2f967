# agent-1.5b on two GPUs of 80 GB that both sample and then both train. For another number, change both counts alike.
extends: agent-1.5b
run:
  shared_gpu: true
rollout:
  workers: 2
  gpus: 0.7
  vllm: {gpu_memory_utilization: 0.6}
learner:
  ranks: 2
  gpus: 0.3
