# The paper's WebShop run at 1.5B, with verl-agent's recipe: 1,000 products and synthetic goals.
# Unlike verl-agent's, its test goals are held out; env.webshop.shuffle=verl-agent gives theirs.
# It asks for two GPUs of 80 GB, and for the shop: run `t2spo data webshop` first, or set env.data.
extends: alfworld-1.5b
env:
  name: webshop
  max_steps: 15
rollout:
  max_prompt_tokens: 4096
learner:
  minibatch: 64
