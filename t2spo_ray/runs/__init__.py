"""What a run plays and leaves behind: its schedule, its folder and files, and the rules for resuming it."""
