"""Playing episodes: the rollout loop, the engines that sample for it, and the warm start's demonstrations."""
