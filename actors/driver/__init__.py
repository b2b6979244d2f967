"""The job's main process: `launch` checks and sets up a run, and `trainer` runs its rounds."""
