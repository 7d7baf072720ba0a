"""What all figures share."""

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666", "#882255")


def colour(index: int) -> str:
    """After Okabe and Ito, so that colour-blind readers can tell them apart."""
    return COLOURS[index % len(COLOURS)]
