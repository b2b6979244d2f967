# The README's SQL task, on one core.
extends: ../examples/sql/env.yaml
run: {rounds: 8}
model: {dtype: bfloat16}
eval: {split: test, every: 2}
learner: {threads: 1}
wandb: {mode: disabled}
