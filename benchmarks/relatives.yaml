# SmolLM2-135M-Instruct on benchmarks/relatives.py, on one core. The warm start teaches the calls' form, and no more.
extends: agent
run: {rounds: 8}
env: {name: benchmarks/relatives.py, context: conversation, reply: tools, max_steps: 3}
model: {dtype: bfloat16, chat_template: hermes}
warmstart: {steps: 20, batch: 8, episodes: 60, noise: 0, lr: 1e-3}
rollout: {tasks: 6, group_size: 4, temperature: 1, max_reply_tokens: 28}
eval: {every: 0}
learner: {threads: 1, lr: 3e-4, epochs: 2, minibatch: 24, microbatch_tokens: 4096, lora: {rank: 16}}
wandb: {mode: disabled}
