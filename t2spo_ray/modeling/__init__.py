"""Language models as the learner and the engines share them: loading, chat templates, replies and packing."""
