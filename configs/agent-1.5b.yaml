# Your agent, environment or task files on two GPUs of 80 GB: t2spo train agent-1.5b env.name=FILE.py
# It has the default algorithm, and nothing in it is under TabPFN's licence.
env:
  name: recall
  max_steps: 20
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  dtype: bfloat16
rollout:
  engine: vllm
  gpus: 1
learner:
  gpus: 1
  old_logprobs: auto
  shuffle: groups
  compile: true
  microbatch_tokens: 6144
