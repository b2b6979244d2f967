"""The terms that add up to each step's advantage, and the sentence that names the largest.

All come from what the algorithm stored. Nothing here knows an algorithm's formulas.
"""

from dataclasses import dataclass

import pyarrow as pa

ROUNDING = 1e-9
COLUMNS = ["step", "advantage", "terms", "gae", "gae_decay", "token_advantages"]
OWN = "this step's TD error"
LATER = "later steps"


@dataclass(frozen=True)
class Explanation:
    """A step's advantage as a sum. There are no terms unless its algorithm stored some."""

    terms: dict[str, float]
    sentence: str
    scale: float | None = None
    """What one unit of this step's GAE adds to its advantage."""
    td_error: float | None = None
    """This step's own part of its GAE."""


def explanations(steps: pa.Table) -> list[Explanation]:
    """The explanation of each step, from whole episodes' rows of an episode file."""
    rows = steps.select(COLUMNS).to_pylist()
    found = []
    for row, following in zip(rows, [*rows[1:], *rows[:1]], strict=True):
        terms = dict(row["terms"] or ())
        scale = td_error = None
        if row["gae"] is not None and row["gae_decay"] is not None:
            carried = row["gae_decay"] * following["gae"] if following["step"] else 0
            td_error = row["gae"] - carried
            if "gae" in terms and abs(row["gae"]) > ROUNDING:
                scale = terms.pop("gae") / row["gae"]
                terms |= {OWN: scale * td_error, LATER: scale * carried}
        if terms:
            terms["other terms"] = row["advantage"] - sum(terms.values())
        terms = {name: value for name, value in terms.items() if abs(value) > ROUNDING}
        sentence = _sentence(row["advantage"], terms, by_token=row["token_advantages"] is not None)
        found.append(Explanation(terms, sentence, scale, td_error))
    return found


def _sentence(advantage: float | None, terms: dict[str, float], *, by_token: bool) -> str:
    """The advantage, which way it trains the step, and the largest term for that and against it."""
    if advantage is None:
        return ""
    if by_token:
        return f"Advantage {_signed(advantage)}, to which each token adds its own."
    if not advantage:
        return "Advantage 0: neither reinforced nor discouraged."
    words = f"Advantage {_signed(advantage)}: {'reinforced' if advantage > 0 else 'discouraged'}"
    ranked = sorted(terms.items(), key=lambda term: abs(term[1]), reverse=True)
    along = [f"{name} ({_signed(value)})" for name, value in ranked if value * advantage > 0]
    against = [f"{name} ({_signed(value)})" for name, value in ranked if value * advantage < 0]
    if along:
        words += f"{' most' if along[1:] else ''} by {along[0]}"
    return f"{words}, despite {against[0]}." if against else f"{words}."


def _signed(number: float) -> str:
    return f"{float(f'{number:.3g}'):+.10g}".replace("-", "\N{MINUS SIGN}", number < 0) if number else "0"
