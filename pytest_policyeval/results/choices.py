"""What gates and reports say of a selection or a bisection."""

from pytest_policyeval.base.formatting import counted, in_points
from pytest_policyeval.schema.choices import BY_SUCCESS, Bisection, Selection


def selection_sentences(selection: Selection) -> list[str]:
    measure = "success rate" if selection.by == BY_SUCCESS else "mean reward"
    among = counted(len(selection.candidates), "checkpoint")
    sentences = [
        f"{selection.chosen} was chosen from {among} by its {measure}, in {selection.episodes:,} episodes.",
        "Its results in this report are from other seeds, which took no part in that. Close checkpoints cannot be told "
        "apart, so another may be slightly better.",
    ]
    scores = {candidate.score for candidate in selection.candidates}
    if selection.by == BY_SUCCESS and scores in ({0}, {1}):
        sentences.append("All had the same success rate on the first seeds, so the reward decided which went on.")
    return sentences


def bisection_verdict(bisection: Bisection) -> str:
    """Return the sentences of a bisection's gate."""
    against = bisection.against or "the best one before it"
    sought = f"It looked for falls of {in_points(bisection.fall)}, and may miss a smaller one."
    confirmation = bisection.confirmation
    if confirmation is None:
        among = counted(len(bisection.candidates), "checkpoint")
        return f"None of {among} was found to be worse than {against}. {sought}"
    caveat = ", approximate" if confirmation.approximate else ""
    return (
        f"{bisection.first_bad} is the first bad checkpoint, and {bisection.last_good} the last good one. On "
        f"{confirmation.episodes:,} fresh episodes it succeeded in {confirmation.succeeded:,}, and "
        f"{confirmation.reference} in {confirmation.reference_succeeded:,} (p = {confirmation.p_value:.2g}{caveat}). "
        f"{sought}"
    )


def bisection_sentences(bisection: Bisection) -> list[str]:
    compared = "that pair" if bisection.first_bad else "the last checkpoint with its reference"
    sentences = [
        bisection_verdict(bisection),
        f"That took {bisection.episodes:,} episodes. The rest of this report compares {compared}, on other seeds.",
    ]
    if bisection.left_out:
        sentences.append(f"Left out, since their steps are not known: {', '.join(bisection.left_out)}.")
    return sentences
