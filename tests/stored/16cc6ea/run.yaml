extends: quickstart
run: {dir: run, ray: false, rounds: 3}
env: {name: hallway.py, options: {rooms: 4}}
model: {tiny: {layers: 1, heads: 1}}
rollout: {workers: 1, tasks: 6, group_size: 4}
estimator: {min_support: 8, history_rows: 24}
warmstart: {steps: 200, episodes: 300, mistakes: 0.2}
eval: {temperature: 1}
wandb: {mode: disabled}
