"""Splits that share data, made from four quarters of a survey."""

from itertools import permutations

import healpy as hp
import numpy as np
import pytest

from hpcsim.api import UserError, open_run
from hpcsim.bmode.harmonics import per_mode
from hpcsim.bmode.inference.checks.splits import shared_splits
from hpcsim.bmode.sky.observatory import Observatory

QUARTERS = {"full": [0, 1, 2, 3], "hm1": [0, 1], "hm2": [2, 3], "odd": [0, 2], "even": [1, 3]}
QUARTERS |= {"first": [0], "second": [1], "rest": [1, 2, 3]}


@pytest.mark.parametrize(
    ("names", "are_shared"),
    [
        ("hm1 hm2", False),
        ("first rest", False),
        ("first second hm2", False),
        ("full hm1", True),
        ("full hm1 hm2", True),
        ("hm1 hm2 odd even", True),
    ],
)
def test_splits_that_share_data_are_found_in_any_order(echo, sky, names, are_shared):
    observatory = Observatory(instrument=echo, nside=16, lmax=32, beam_fwhm_deg=9)
    sigma = 2 * per_mode(np.sqrt(observatory.noise))[:, None]
    quarters = sky[0][:, None] + sigma * np.random.default_rng(0).standard_normal((4, 20, 2, sigma.shape[2]))
    for order in list(permutations(names.split()))[::-5]:
        splits = np.array([quarters[QUARTERS[name]].mean(axis=0) for name in order])
        assert (shared_splits(splits, observatory) is not None) == are_shared


@pytest.mark.slow
def test_a_full_map_beside_its_halves_is_refused(quick, echo, tmp_path):
    run, rng, maps = open_run(quick), np.random.default_rng(0), {}
    for label, file, depth in zip(echo.labels, run.export(tmp_path), echo.depth_uk_arcmin, strict=True):
        full = hp.read_map(file, (1, 2))
        null = rng.standard_normal(full.shape) * depth / hp.nside2resol(32, arcmin=True)
        maps[label] = [full + null, full, full - null]
    with pytest.raises(UserError, match=r"\]\[1\] has no noise of its own"):
        run.apply(maps, unit="uK_CMB", band_limit=47)
    halves = {label: splits[::2] for label, splits in maps.items()}
    assert run.apply(halves, unit="uK_CMB", band_limit=47).null_p_value > 0.001
