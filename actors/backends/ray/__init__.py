"""The backend on Ray: an elastic pool of rollout workers, a memory actor and the learner's ranks."""
