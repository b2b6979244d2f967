"""Whether the learner works on one GPU, and how fast. It needs no network, Ray or vLLM (see scripts/gpu-wheels).

    python -m benchmarks.gpu [PART ...] [--tiny] [--no-compile]

The model has Qwen2.5-1.5B's shape and random weights, and the settings are those of the alfworld-1.5b recipe.

    generation   weight sync to the transformers engine, and a round's episodes cut to three steps
    tabpfn       TabPFN v2's architecture with random weights: a full history, and a round's states
    round        compiling, the read pass (reference log-probabilities) and the update, for a whole round
    kernels      the ten costliest kernels of one mini-batch
    gradient     bfloat16 and each fast path against plain transformers in float32, in full and with LoRA
    checkpoint   saving and restoring the weights and the optimizer, in full and with LoRA

A PART is any start of a part's name, such as `gradient/lora`. Results go to stdout and tracebacks to stderr. After a
part raises, crashes or hangs, the others go on in a new process. The exit status is 1 if any part failed.

It is sized for 7 minutes on one H100, with 30 GB free in TMPDIR. That time is untested, and comes from arithmetic:
90 s for the weights, generation and TabPFN; 90 s to load and compile; 80 s for the round's 22 PFLOP at 275 TFLOP/s;
20 s for the profile; and 140 s for the gradients and checkpoints, which run side by side.
"""
