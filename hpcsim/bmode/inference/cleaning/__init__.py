"""From observed channels to a cleaned map and its error, with no prior on the CMB."""
