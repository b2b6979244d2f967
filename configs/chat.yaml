# A pretrained chat model on two cores, in a conversation of free text. Start from this for your own chat task.
extends: agent
env:
  name: recall
  context: conversation
  reply: text
  system: You answer with a single word.
  max_steps: 4
rollout:
  max_reply_tokens: 6
