# SmolLM2-135M-Instruct on a small game, on one core. Give env.name, env.options and env.max_steps.
# The settings were chosen so that GRPO learns: with one epoch it did not.
extends: agent
env: {prompt: benchmarks/games.jinja, system: Play.}
model: {dtype: bfloat16}
# Random actions, since the model's own preferences leave it too few successes to learn from.
warmstart: {steps: 20, batch: 16, episodes: 64, mistakes: 1, lr: 1e-4}
rollout: {tasks: 8, group_size: 4, temperature: 1, constrained: true}
eval: {every: 0}
algorithm: {entropy: 0.05}
learner: {threads: 1, lr: 2e-4, epochs: 4, minibatch: 512, microbatch_tokens: 8192, lora: {rank: 16}}
wandb: {mode: disabled}
