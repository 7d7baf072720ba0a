"""NaMaster's half of namaster_cross.py. It imports no hpcsim, so that any Python with pymaster can run it.

It reads the names of .npz files from its input: first that of the window, then that of each sky.
It answers each sky with a line of JSON.
"""

import json
import sys
import time
from itertools import combinations_with_replacement

import numpy as np
import pymaster

setup = np.load(sys.stdin.readline().strip())
window, beams, edges = setup["window"], setup["beams"], setup["edges"]
lmax = beams.shape[1] - 1
ell = np.arange(2, lmax + 1)
# As in hpcsim, what lies outside the bands has no weight, and counts as part of the nearest.
weights = (2.0 * ell + 1) * ((edges[0] <= ell) & (ell < edges[-1]))
bins = pymaster.NmtBin(bpws=np.searchsorted(edges[1:-1], ell, "right"), ells=ell, weights=weights, lmax=lmax)
pairs = list(combinations_with_replacement(range(len(beams)), 2))


def field(stokes, beam):
    options = {"purify_b": True, "n_iter": 0, "n_iter_mask": 0, "lmax": lmax, "lmax_mask": lmax, "lite": True}
    return pymaster.NmtField(window, stokes, spin=2, beam=beam, **options)


empty = [field(None, beam) for beam in beams]
workspaces = [pymaster.NmtWorkspace.from_fields(empty[a], empty[b], bins) for a, b in pairs]
for line in sys.stdin:
    maps = np.load(line.strip())["maps"]
    start = time.process_time()
    fields = [[field(split, beam) for split in splits] for splits, beam in zip(maps, beams, strict=True)]
    spectra = [
        workspace.decouple_cell(
            sum(pymaster.compute_coupled_cell(fields[a][s], fields[b][1 - s]) for s in (0, 1)) / 2
        )
        for workspace, (a, b) in zip(workspaces, pairs, strict=True)
    ]
    seconds = time.process_time() - start
    print(json.dumps([np.array(spectra)[:, 3].T.tolist(), seconds]), flush=True)
