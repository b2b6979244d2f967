extends: quickstart
run: {dir: run, ray: false, rounds: 4}
env: {name: hallway.py, options: {rooms: 4}}
model: {tiny: {layers: 1, heads: 1}}
rollout: {workers: 1, tasks: 6, group_size: 4}
estimator: {min_support: 8, history_rows: 256}
warmstart: {steps: 200, episodes: 300, mistakes: 0.6}
eval: {temperature: 1}
wandb: {mode: disabled}
