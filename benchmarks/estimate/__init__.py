"""An estimate of the paper's ALFWorld round on H100s, made on a CPU.

    .venv-gpu/bin/python -m benchmarks.estimate GAMES [KEY=VALUE ...]

A script plays a round of alfworld-1.5b on real games, through our rollout loop, SmolLM2's tokenizer and the official
vLLM's front end. That process's CPU time is measured. The GPU's work is counted, at Qwen2.5's shapes, from the real
prompts and the learner's real micro-batches. Its seconds follow from the assumptions that are printed.
"""
