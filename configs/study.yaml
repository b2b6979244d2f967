# The quickstart with all six task types, as one process on one core, so that runs can go side by side.
extends: quickstart
run:
  ray: false
  rounds: 30
env:
  max_steps: 14
  generator: {objects: 2, task_types: [pick, look, clean, heat, cool, pick_two], train_games: 600, eval_games: 180}
rollout:
  workers: 1
  tasks: 8
eval:
  every: 6
algorithm:
  ppo: {critic_lr: 3e-3}
estimator:
  min_support: 128
learner:
  threads: 1
  lr: 5e-4
  minibatch: 96
  old_logprobs: sampler
warmstart:
  steps: 600
wandb:
  mode: disabled
