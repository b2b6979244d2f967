# SmolLM2-135M-Instruct on a CPU, in small generated rooms. For real games, add env.data=PATH env.max_steps=30.
run:
  rounds: 10
env:
  data: generated
  max_steps: 14
  prompt: compact
  window: 3
  generator: {receptacles: 5, objects: 4, eval_games: 24}
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  engine: transformers
  tasks: 4
  group_size: 4
  constrained: true
  max_prompt_tokens: 1024
  max_reply_tokens: 64
  concurrency: 16
algorithm:
  kl: 0
estimator:
  min_support: 128
learner:
  lr: 1e-5
  minibatch: 64
  microbatch_tokens: 1024
warmstart:
  steps: 60
  episodes: 200
  batch: 8
  lr: 2e-4
