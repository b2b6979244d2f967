# The paper's ALFWorld run at 1.5B, with verl-agent's recipe, which the defaults follow (docs/configuration.md).
# It asks for two GPUs of 80 GB, and for the games: run `t2spo data alfworld` first, or set env.data.
# Its algorithm is the paper's. For ours, add algorithm.name=t2spo-gae estimator.name=ridge.
env:
  prompt: shared  # says what verl-agent's does, in an order that is cheaper to train on; theirs is like `full`
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  dtype: bfloat16
rollout:
  engine: vllm
  gpus: 1
  max_prompt_tokens: 2048
  max_reply_tokens: 512
  concurrency: 140  # an evaluation's games, so that none waits
algorithm:
  name: t2spo
  feedback: success
estimator:
  checkpoint: tabpfn-v2  # its licence can bind the name of a policy that you publish (docs/method.md)
  gpus: 0.25
learner:
  gpus: 0.75
  old_logprobs: auto
  shuffle: groups
  compile: true
  microbatch_tokens: 6144
