"""Whether observed maps are the sky that their headers claim."""
