"""Samples as a chain that GetDist and anesthetic read, by the root `chain`."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd


def _tags(names: Iterable[str]) -> dict[str, str]:
    """A distinct word of ASCII for each name: the files part at spaces, and give *, ?, # and ! a meaning."""
    tags: dict[str, str] = {}
    for name in names:
        tag = "_".join(re.findall(r"\w+", name, re.ASCII)) or "parameter"
        while tag in tags.values():
            tag += "_"
        tags[name] = tag
    return tags


def encode_chain(
    samples: pd.DataFrame,
    ln_likelihood: np.ndarray,
    ranges: Mapping[str, tuple[float, float]],
    weights: np.ndarray | None = None,
) -> dict[str, bytes]:
    """The files by name. `ranges` are the hard ends of priors, at which GetDist must not smooth."""
    weights, tags = np.ones(len(samples)) if weights is None else weights, _tags(samples)
    rows = pd.DataFrame(np.column_stack([weights, -ln_likelihood, samples]))
    labels = (f"{tag}\t\\mathrm{{{tag.replace('_', r'\_')}}}\n" for tag in tags.values())
    ends = {
        tags[name]: [f"{end:.9g}" if np.isfinite(end) else "N" for end in ranges[name]] for name in ranges
    }
    texts = {
        "chain.txt": rows.to_csv(sep=" ", header=False, index=False, float_format="%.9g"),
        "chain.paramnames": "".join(labels),
        "chain.ranges": "".join(f"{tag} {low} {high}\n" for tag, (low, high) in ends.items()),
    }
    return {name: text.encode() for name, text in texts.items()}
