# Gemma 3 4B with images, on two GPUs of 80 GB: t2spo train vision-4b env.name=FILE.py
# The model is gated, so accept its licence on the hub and set HF_TOKEN.
extends: agent-1.5b
model:
  name: google/gemma-3-4b-it
rollout:
  max_prompt_tokens: 8192  # an image takes 256
learner:
  lr: 2e-5
  lora: {rank: 32}
