# A 1.5B student and a 7B teacher on two GPUs of 80 GB: t2spo train distill-1.5b env.name=FILE.py
# To learn from your rewards too, add algorithm.name=t2spo-gae rollout.group_size=8 rollout.tasks=16.
extends: agent-1.5b
algorithm:
  name: distill
teacher:
  name: Qwen/Qwen2.5-7B-Instruct
rollout:
  tasks: 128
  group_size: 1  # the teacher scores each episode by itself
