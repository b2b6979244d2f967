# SmolVLM-256M-Instruct on benchmarks/pixels.py, on one core. Each cell of the grid is one token.
extends: games.yaml
run: {rounds: 24}
env: {name: benchmarks/pixels.py, max_steps: 10, prompt: benchmarks/pixels.jinja, system: null, reply: text}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false, max_image_size: {longest_edge: 192}, size: {longest_edge: 192}, image_seq_len: 9}
