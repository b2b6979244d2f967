"""The in-context estimator: it predicts a label for each state from the labelled states of earlier rounds.

states -> features -> a regressor, prompted with a frozen snapshot of the history -> predictions
"""
