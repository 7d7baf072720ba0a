"""The gas before the first stars: its thermal history and its spin-exchange rates."""

import atexit
import threading
from functools import cache
from typing import Any

import numpy as np

# Planck 2015, as in ARES.
H = 0.6774
OMEGA_M = 0.3089
OMEGA_B = 0.0486
HELIUM_FRACTION = 0.2453
T_CMB_K = 2.7255
HYDROGEN_PER_CM3 = 1.8894e-7

# Temperature in K: rate. Zygelman (2005), as tabulated in ARES, in 1e-12 cm³/s.
KAPPA_HH = {
    1: 0.138, 2: 0.143, 4: 0.271, 6: 0.66, 8: 1.47, 10: 2.88, 15: 9.1, 20: 17.8, 25: 27.3, 30: 36.7,
    40: 53.8, 50: 68.6, 60: 81.4, 70: 92.5, 80: 102, 90: 111, 100: 119, 200: 175, 300: 209, 500: 256,
    700: 291, 1000: 331, 2000: 427, 3000: 497, 5000: 603, 7000: 687, 10000: 787,
}  # fmt: skip
# As tabulated in ARES, in 1e-9 cm³/s.
KAPPA_EH = {
    1: 0.239, 2: 0.337, 5: 0.53, 10: 0.746, 20: 1.05, 50: 1.63, 100: 2.26, 200: 3.11, 500: 4.59,
    1000: 5.92, 2000: 7.15, 3000: 7.71, 5000: 8.17, 7000: 8.32, 10000: 8.37, 15000: 8.29, 20000: 8.11,
}  # fmt: skip

_CAMB_LOCK = threading.Lock()  # its Fortran has global state


@cache
def _background() -> Any:
    import camb

    cosmology = camb.CAMBparams()
    cosmology.set_cosmology(
        H0=100 * H,
        ombh2=OMEGA_B * H**2,
        omch2=(OMEGA_M - OMEGA_B) * H**2,
        YHe=HELIUM_FRACTION,
        TCMB=T_CMB_K,
        mnu=0,
        num_massive_neutrinos=0,
    )
    cosmology.Reion.Reionization = False  # the tanh model brings its own
    atexit.register(
        _background.cache_clear
    )  # CAMB cannot free its results once Python has begun to shut down
    return camb.get_background(cosmology)


def thermal_history(redshift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gas temperature in K and the residual electron fraction, from CAMB."""
    with _CAMB_LOCK:
        history = _background().get_background_redshift_evolution(np.array(redshift, float), ["T_b", "x_e"])
    return history["T_b"], history["x_e"]


@cache
def rate_lines() -> np.ndarray:
    """Intercept and slope of kappa_HH, then of kappa_eH, in cm³/s, for each whole kelvin: (kelvin, 4).

    Both tables are linear between whole numbers, so indexing by int(T) interpolates them with no search.
    """
    kelvin = np.arange(max(KAPPA_EH) + 2.0)
    lines = []
    for table, unit in ((KAPPA_HH, 1e-12), (KAPPA_EH, 1e-9)):
        rate = unit * np.interp(kelvin, list(table), list(table.values()))
        slope = np.diff(rate)
        lines += [rate[:-1] - slope * kelvin[:-1], slope]
    return np.column_stack(lines)
