"""One sky's spectrum and r, by the reduction and the network that the simulations took."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from hpcsim.bmode.harmonics import LMIN, Modes, per_mode
from hpcsim.bmode.ilc import combine
from hpcsim.bmode.inference.estimators import Robust
from hpcsim.bmode.inference.posterior import DETECTION, cell_centres, cell_edges
from hpcsim.bmode.inference.reduction import Reducer
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.theory import R_MAX
from hpcsim.engine.errors import UserError

ADVICE = (
    "Check each file's unit, beam, channel and POLCCONV, or train a run for this instrument. No r is given."
)


def measure(
    sky: Modes, sources: Sequence[str], robust: Robust, observatory: Observatory, window: np.ndarray
) -> xr.Dataset:
    """From harmonics (channel, mode) with no beam. `sources` name the channels, and `window` is the run's."""
    alm = sky.b * per_mode(window[LMIN:])
    reduced = Reducer(observatory, window, with_features=True).from_harmonics(alm[None])
    findings = robust.range.findings(reduced["checks"][0], sources)
    if robust.range.is_refused(reduced["checks"])[0]:
        raise UserError(f"These maps lie outside what the model was trained on: {findings}. {ADVICE}")
    cautions = [f"The Galaxy's spectrum is rougher than any in training: {findings}."] * bool(findings)
    estimate = robust(reduced.__getitem__)
    assert estimate.posterior and estimate.interval
    summary, density, weights = (
        estimate.posterior.summary(),
        estimate.posterior.density[0],
        reduced["weights"][0],
    )
    if (end := density[-1] / density.max()) > DETECTION:
        cautions.append(
            f"The posterior is still at {end:.0%} of its peak where the prior ends, at r = {R_MAX}. "
            "So the prior sets the upper limits, and r may be higher."
        )
    cleaned = observatory.sphere.synthesize(combine(weights, alm))
    cleaned[observatory.mask_weights == 0] = np.nan
    spectra = {
        "cl": estimate.cl,
        "cl_lo68": estimate.interval[0],
        "cl_hi68": estimate.interval[1],
        "cl_ilc": reduced["cl_ilc"],
    }
    variables = {
        **{name: ("ell", cl[0], {"units": "uK_CMB^2"}) for name, cl in spectra.items()},
        **{name if name == "detected" else f"r_{name}": values[0] for name, values in summary.items()},
        "posterior": ("r", density, {"prior": f"flat on 0 to {R_MAX}"}),
        "weights": ("channel", weights),
        "source": ("channel", list(sources)),
        "cleaned_b": (
            "pixel",
            cleaned,
            {"units": "uK_CMB", "ordering": "RING", "fwhm_arcmin": 60 * observatory.beam_fwhm_deg},
        ),
    }
    axes = {
        "ell": observatory.ell,
        "r": cell_centres(cell_edges()),
        "channel": list(observatory.instrument.labels),
    }
    return xr.Dataset(variables, axes, {"cautions": cautions})
