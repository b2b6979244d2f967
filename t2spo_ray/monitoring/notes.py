"""Why a step's credit is 0, or that it was clipped: the words for each value of the stored `note`."""

NOTES = {
    "no_prediction": "there was no prediction",
    "unchanged": "the observation did not change",
    "failure": "the episode failed here",
    "cut_off": "the step limit ended the episode here",
    "no_drop": "the distance did not change",
    "tied": "the action was seen to be no better or worse than expected",
    "gated": "the gate, the weight or the trust was 0",
    "clipped": "clipped",
}
