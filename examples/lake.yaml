# SmolLM2-135M-Instruct crosses Gymnasium's FrozenLake, on two cores. From the project's root.
extends: agent
run: {rounds: 16}
env:
  name: gym:FrozenLake-v1
  options: {map_name: 4x4, is_slippery: false, reward_schedule: [1, 0, -0.01]}
  prompt: examples/lake.jinja
  system: Play.
  max_steps: 16
warmstart: {steps: 20, batch: 16, episodes: 64, mistakes: 1, lr: 1e-4}  # random moves, so that it explores
rollout: {tasks: 8, group_size: 4, temperature: 1, constrained: true}
eval: {every: 0}  # there is one map, so nothing can be held out
algorithm: {entropy: 0.05}
learner: {lr: 2e-4, epochs: 4, minibatch: 512, microbatch_tokens: 8192, lora: {rank: 16}}
