import numpy as np
import pytest
from outside_sky import camb_spectra


@pytest.mark.parametrize("r", [0, 1e-6, 0.0013, 0.052, 0.1])
def test_theory_is_a_direct_camb_call(theory, r):
    np.testing.assert_allclose(theory.spectrum(r), camb_spectra(r, 47)[2, 2:], rtol=0.002)


def test_lensing_is_not_cut_short(theory):
    np.testing.assert_allclose(theory.spectrum(0)[[0, -1]], [1.90e-6, 1.95e-6], rtol=0.01)


def test_the_consistency_relation_bends_the_spectrum(theory):
    tensor = theory.spectrum(0.1, lensing=0)[0]
    assert tensor / (0.1 * 1.6286e-2) == pytest.approx(1.061, abs=0.002)
