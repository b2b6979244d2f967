"""Why a step's credit is 0, or that it was clipped: the words for each value of the stored `note`."""

NOTES = {
    "no_prediction": "there was no prediction",
    "unchanged": "the observation did not change",
    "failure": "the episode failed here",
    "cut_off": "the step limit ended the episode here",
    "no_drop": "the distance did not change",
    "tied": "no other action from this state was seen to be better or worse",
    "gated": "the gate, the weight or the trust was 0",
    "clipped": "clipped",
}
