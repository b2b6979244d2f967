# SmolVLM-256M-Instruct on benchmarks/pixels.py, on one core.
extends: games.yaml
run: {rounds: 16}
env: {name: benchmarks/pixels.py, max_steps: 10, prompt: benchmarks/pixels.jinja, system: null, reply: text}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false, size: {longest_edge: 512}}
