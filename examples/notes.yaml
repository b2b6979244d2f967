# Questions on short notes, for SmolLM2-135M-Instruct on a CPU. The README has three ways to train on them.
extends: agent
run: {rounds: 5}
env:
  tasks: {train: examples/notes-train.csv, test: examples/notes-test.csv}
rollout: {max_reply_tokens: 8}
