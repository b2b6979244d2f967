# The tool testbed: SmolLM2-135M-Instruct on orders.py, on one core.
extends: agent
run: {rounds: 9}
env:
  name: benchmarks/orders.py
  context: conversation
  reply: text
  system: "Tools: pick food|tools|clothes|music, pack paper|wood|plastic, ship road|rail|air"
  max_steps: 4
rollout: {tasks: 8, group_size: 4, temperature: 1, max_reply_tokens: 4}
eval: {every: 3}
learner: {threads: 1, lr: 3e-5, minibatch: 64, old_logprobs: sampler}
warmstart: {steps: 16, episodes: 128, batch: 24, lr: 1e-4, noise: 0}
wandb: {mode: disabled}
