"""The one decision of the rule, as plain arithmetic that Numba and Triton both compile."""


def needs_update(lead: float, margin: float, loses_tie: int, has_margin: int) -> int:
    """Whether the right answer is not far enough ahead.

    Args:
        lead: y·f for a unit on its own, f_true - f_best_wrong for the joint rule.
        margin: 0 where the rule has none.
        loses_tie: whether a lead of 0 gives the wrong prediction.
        has_margin: with a margin, a lead equal to it always updates.
    """
    return (lead < margin) | ((lead == margin) & (loses_tie | has_margin))
