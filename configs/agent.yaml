# A pretrained chat model on two cores, for your own agent: t2spo train agent env.name=FILE.py
run:
  rounds: 12
  ray: false
env:
  max_steps: 8
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
rollout:
  engine: transformers
  tasks: 8
  group_size: 8
  temperature: 0.6  # at 1, so small a model seldom says anything right
  max_reply_tokens: 64
eval:
  every: 12
algorithm:
  kl: 0
  entropy: 0
learner:
  lr: 2e-5
  minibatch: 32  # a round is small here, and one optimizer step for it would learn less in a second
  microbatch_tokens: 2048
