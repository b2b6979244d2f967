# SmolLM2-135M-Instruct on a small game, on one core, with no warm start. Give env.name, env.options and env.max_steps.
extends: agent
run: {rounds: 16}
env: {prompt: benchmarks/games.jinja, system: Play.}
rollout: {tasks: 8, group_size: 4, temperature: 1, constrained: true}
eval: {every: 0}
learner: {threads: 1, lr: 3e-5, minibatch: 64, old_logprobs: sampler}
wandb: {mode: disabled}
