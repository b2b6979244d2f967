# A tiny policy in small generated rooms: minutes on two cores, with no GPU, account or data.
run:
  rounds: 20
env:
  data: generated
  max_steps: 12
  prompt: compact
  window: 3
  generator:
    receptacles: 4
    objects: 1
    task_types: [clean, heat, cool]
    train_games: 4000
    eval_games: 240
model:
  name: tiny
  tiny: {layers: 2, heads: 2}
rollout:
  workers: 2
  engine: transformers
  constrained: true
  max_reply_tokens: 128
eval:
  every: 5
algorithm:
  kl: 0
learner:
  lr: 1e-3
  microbatch_tokens: 4096
warmstart:
  steps: 400
  episodes: 2000
  noise: 0
  mistakes: 0.5  # a weak teacher, so that training has something to correct
  lr: 3e-3
