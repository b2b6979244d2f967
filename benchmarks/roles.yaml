# The language-model testbed, in small rooms. From the project's root: t2spo train benchmarks/roles.yaml
extends: study
run: {rounds: 24, checkpoint_every: 800}
env:
  name: benchmarks/roles.py
  options: {receptacles: 6, objects: 3, skill: 0.3}
  max_steps: 20
rollout: {tasks: 8, group_size: 4}
eval: {split: valid_seen, every: 8, temperature: 1}
algorithm: {entropy: 0}
estimator: {min_support: 64}
learner: {minibatch: 256}
warmstart: {mistakes: 0, episodes: 600}
