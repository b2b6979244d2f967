# A tiny policy in the real shop of 1,000 products, on two cores. Run `t2spo data webshop` first, or set env.data.
run:
  rounds: 20
env:
  name: webshop
  max_steps: 15
  prompt: compact
model:
  name: tiny
  tiny: {layers: 2, heads: 3}
rollout:
  workers: 2
  engine: transformers
  constrained: true
  max_reply_tokens: 192
eval:
  every: 10
algorithm:
  feedback: success  # on partial scores, so weak a policy first learns to buy at once
  kl: 0
learner:
  lr: 5e-4
  microbatch_tokens: 4096
warmstart:
  steps: 300
  episodes: 2000
  noise: 0
  mistakes: 0.15  # a weak teacher, so that training has something to correct; at 0.3 too few episodes succeed to learn from
  lr: 3e-3
