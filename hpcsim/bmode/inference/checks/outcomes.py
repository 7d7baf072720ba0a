"""Each check's numbers and cautions, added to a result of either estimator."""

import numpy as np
import xarray as xr

from hpcsim.bmode.inference.checks.e_modes import EModes
from hpcsim.bmode.inference.checks.nulls import TESTS, overall
from hpcsim.engine.report.intervals import POOR_FIT

_POWER = {"units": "uK_CMB^2"}
_ANGLE_SIGMAS = 3.0  # from which the angle is said not to be zero


def with_angle(result: xr.Dataset, angle_deg: float, sigma_deg: float) -> xr.Dataset:
    result = result.assign(angle_deg=angle_deg, angle_sigma_deg=sigma_deg)
    caution = (
        f"The polarization angles are off by {angle_deg:.2f} ± {sigma_deg:.2f} degrees, or the CMB's polarization is "
        "turned by as much. That is fitted and removed."
    )
    is_off = bool(abs(angle_deg) > _ANGLE_SIGMAS * sigma_deg)
    return result.assign_attrs(cautions=[*result.cautions, *[caution] * is_off])


def with_null_tests(result: xr.Dataset, p_values: np.ndarray) -> xr.Dataset:
    """From probabilities (null, channel, test)."""
    tests, cautions = (
        xr.DataArray(p_values, {"test": list(TESTS)}, ("null", "channel", "test")),
        result.cautions,
    )
    if (p := overall(p_values)) < POOR_FIT:
        _, channel, test = np.unravel_index(p_values.argmin(), p_values.shape)
        failure = (
            f"A null test fails (p = {p:.1g}, allowing for their number): {TESTS[test]!r} in channel "
            f"{result.channel[channel].item()}. The splits differ by more than noise, so do not trust this "
            "result, which claims no detection."
        )
        result, cautions = result.assign(detected=False), [failure, *cautions]
    return result.assign(null_tests=tests, null_p_value=p).assign_attrs(cautions=cautions)


def with_e_modes(result: xr.Dataset, found: EModes) -> xr.Dataset:
    spectra = {"ee": found.ee, "ee_sigma": found.ee_sigma, "ee_theory": found.theory}
    spectra |= {"eb": found.eb, "eb_sigma": found.eb_sigma}
    result = result.assign(
        {name: ("e_band", cl, _POWER) for name, cl in spectra.items()} | {"e_p_value": found.p_value}
    )
    result = result.assign_coords(
        e_ell_min=("e_band", found.edges[:-1]), e_ell_max=("e_band", found.edges[1:] - 1)
    )
    if found.is_clear:
        return result
    unclear = (
        "The CMB's E modes do not stand out from the noise and the foregrounds, so the data cannot confirm the pixel "
        "order, the sign of U, the beams or the unit. No detection is claimed."
    )
    return result.assign(detected=False).assign_attrs(cautions=[unclear, *result.cautions])
