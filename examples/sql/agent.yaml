# SmolLM2-135M-Instruct answers questions on a SQLite file, on two cores. From the project's root.
extends: agent
run: {rounds: 6}
env:
  name: examples/sql/agent.py
  tasks: {train: examples/sql/train.csv, valid: examples/sql/valid.csv, test: examples/sql/test.csv}
  max_steps: 4
model: {chat_template: hermes}
warmstart: {data: examples/sql/format.jsonl, steps: 28, batch: 8, lr: 4e-4}  # only the form of a call
rollout: {tasks: 2, group_size: 8, temperature: 1, max_reply_tokens: 48}
eval: {every: 3}
learner: {lr: 1e-4, minibatch: 16, lora: {rank: 16}}
