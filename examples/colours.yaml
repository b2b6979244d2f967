# SmolVLM learns from its rewards that the answer is the colour of a circle, on a CPU.
extends: agent
run: {rounds: 16}
env: {name: examples/colours.py, context: conversation, reply: text}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 192 pixels, which gives 9 tokens. By default each picture is 17 tiles of 512.
  processor: {do_image_splitting: false, max_image_size: {longest_edge: 192}, size: {longest_edge: 192}, image_seq_len: 9}
# The temperature and the entropy bonus keep it from settling on one colour before it has tried the others.
rollout: {tasks: 16, group_size: 4, temperature: 2, constrained: true}
algorithm: {entropy: 0.1}
eval: {every: 16}
learner: {lr: 2e-4, epochs: 2, minibatch: 256, lora: {rank: 16}}
