"""How a run is watched: its metrics, the terminal, wandb and the HTML report."""
