"""The learner: it turns episodes and their advantages into weights. Plain torch, with no Ray."""
