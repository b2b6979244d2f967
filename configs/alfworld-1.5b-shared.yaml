# alfworld-1.5b on two GPUs of 80 GB that both sample and then both train. For more, raise both counts alike.
extends: alfworld-1.5b-one-gpu
rollout:
  workers: 2
learner:
  ranks: 2
