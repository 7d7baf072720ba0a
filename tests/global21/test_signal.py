import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.global21 import gas
from hpcsim.global21.signal import TANH_FIDUCIAL, flattened_gaussian, tanh_signal

BAND = np.linspace(20, 160, 141)
FIDUCIAL = np.array(list(TANH_FIDUCIAL.values()))


def test_tanh_matches_all_ares_models(data):
    parameters = np.loadtxt(data / "ares/parameters.csv", delimiter=",", skiprows=1)[:, 1:]
    frequency, *ares_mk = np.loadtxt(data / "ares/dTb_mK.csv", delimiter=",", skiprows=1).T
    assert len(ares_mk) == 31
    np.testing.assert_allclose(1000 * tanh_signal(frequency, parameters), ares_mk, atol=0.1, rtol=0)


def test_fiducial_turning_points_are_those_of_ares():
    signal_mk = 1000 * tanh_signal(BAND, FIDUCIAL)
    assert (BAND[signal_mk.argmin()], BAND[signal_mk.argmax()]) == (71, 113)
    assert [signal_mk.min(), signal_mk.max()] == pytest.approx([-126.05, 20.57], abs=0.1)


@given(st.lists(st.floats(0.05, 2), min_size=7, max_size=7))
def test_fast_form_equals_the_equations_as_printed(shares):
    j_ref, j_z0, j_dz, t_z0, t_dz, x_z0, x_dz = parameters = FIDUCIAL * shares
    z = 1420.4057 / BAND - 1
    t_gas, electrons = gas.thermal_history(z)
    t_k, t_gamma = t_gas + 500 * (1 + np.tanh((t_z0 - z) / t_dz)), 2.7255 * (1 + z)
    atoms, free = (np.interp(t_k, list(k), list(k.values())) for k in (gas.KAPPA_HH, gas.KAPPA_EH))
    x = 1.8894e-7 * (1 + z) ** 3 * (1e-12 * atoms + 1e-9 * electrons * free) * 0.068 / 2.85e-15 / t_gamma
    x += 11.03727 * j_ref / 2 * (1 + np.tanh((j_z0 - z) / j_dz)) / (1 + z)
    t_spin = (1 + x) / (1 / t_gamma + x / t_k)
    height = 0.027 * 0.0486 * 0.6774**2 / 0.023 * np.sqrt(0.15 / (0.3089 * 0.6774**2) * (1 + z) / 10)
    expected = height * (1 - np.tanh((x_z0 - z) / x_dz)) / 2 * (1 - t_gamma / t_spin)
    np.testing.assert_allclose(tanh_signal(BAND, parameters, dtype=np.float64), expected, atol=1e-12)
    np.testing.assert_allclose(tanh_signal(BAND, parameters), expected, atol=5e-6)


def test_parameters_may_come_by_name_in_any_order():
    by_name = dict(reversed(TANH_FIDUCIAL.items())) | {"J_ref": np.array([[11.69], [5.0]])}
    np.testing.assert_allclose(tanh_signal(BAND, by_name), tanh_signal(BAND, [FIDUCIAL, [5, *FIDUCIAL[1:]]]))


def test_batches_keep_their_shape_and_order():
    parameters = FIDUCIAL * np.random.default_rng(0).uniform(0.5, 1.5, (3, 50, 7))
    signals = tanh_signal(BAND, parameters)
    assert signals.shape == (3, 50, 141)
    np.testing.assert_allclose(signals[2, 41], tanh_signal(BAND, parameters[2, 41]), atol=1e-6)


@given(st.floats(0.01, 2), st.floats(60, 90), st.floats(2, 40), st.floats(0.01, 50))
def test_flattened_gaussian_has_its_depth_and_full_width(depth, centre, width, tau):
    signal = flattened_gaussian(centre + width * np.array([-0.5, 0, 0.5]), [depth, centre, width, tau])
    np.testing.assert_allclose(signal, [-depth / 2, -depth, -depth / 2], rtol=1e-4)
