"""A run's reduction and its estimator `robust`, applied to a user's sky."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from healpy import UNSEEN

from hpcsim.bmode import figures, forecast_figures
from hpcsim.bmode.conventions import check_angles, check_frames
from hpcsim.bmode.estimators import Robust
from hpcsim.bmode.fits import encode_maps
from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.ilc import combine
from hpcsim.bmode.observations import Observation, read_channels
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.posterior import DETECTION, QUANTILES
from hpcsim.bmode.priors import PRIORS
from hpcsim.bmode.reduction import Reducer
from hpcsim.bmode.theory import R_MAX, Theory
from hpcsim.engine.errors import UserError
from hpcsim.engine.page import Figure, Page, Section
from hpcsim.engine.study import Results

_ADVICE = (
    "Check each file's unit, beam, channel and POLCCONV, or train a run for this instrument. No r is given."
)


@dataclass(frozen=True)
class Measurement:
    spectra: dict[str, np.ndarray]  # cl, cl_lo68, cl_hi68 and cl_ilc, in µK²
    density: np.ndarray  # of r, on the cells of `posterior.cell_edges()`
    r: dict[str, float]  # each of QUANTILES
    detected: bool
    weights: np.ndarray
    cleaned: np.ndarray  # the pixel ILC's B map under the run's window, NaN where masked
    sources: Sequence[str]
    assumptions: list[str]
    cautions: list[str]


class Analyst:
    def __init__(self, observatory: Observatory, results: Results) -> None:
        if not observatory.job.has_robust:
            raise UserError(
                "This run has no estimator robust, and paper is right only on the sky it was trained on. "
                "Apply a run of bmode-robust."
            )
        self.observatory, self.robust = observatory, Robust(observatory, results.model("robust"))
        self.theory = Theory(results.sims.read("train", "theory"))
        self._window = results.sims.read("train", "window")
        self._reducer = Reducer(observatory, self._window)

    def from_files(self, files: Sequence[Path], manifest: Path | None = None) -> Measurement:
        observatory = self.observatory
        dropped = observatory.job.instrument.drop
        return self.measure(
            read_channels(files, observatory.instrument, observatory.lmax, manifest, dropped=dropped)
        )

    def _check_family(self, checks: np.ndarray, sources: Sequence[str]) -> list[str]:
        findings = self.robust.range.findings(checks[0], sources)
        if self.robust.range.is_refused(checks)[0]:
            raise UserError(f"These maps lie outside what the model was trained on: {findings}. {_ADVICE}")
        return [f"The Galaxy's spectrum is rougher than any in training: {findings}."] * bool(findings)

    def _assumptions(self, sky: Observation) -> list[str]:
        prior = PRIORS[self.observatory.job.simulation.r_prior].description
        return [
            *sky.assumptions,
            *self.observatory.assumptions,
            f"The spectrum is lensing plus tensors. The prior on r is flat on 0 to {R_MAX}, and C_ell carries "
            f"the training prior on r ({prior}).",
        ]

    def measure(self, sky: Observation) -> Measurement:
        alm, sources = sky.e_and_b[:, 1] * per_mode(self._window[LMIN:]), sky.sources
        try:
            with np.errstate(divide="raise", invalid="raise"):
                cautions = check_frames(sky) + check_angles(sky)
                reduced = self._reducer.from_harmonics(alm[None])
        except (FloatingPointError, np.linalg.LinAlgError):
            raise UserError(f"These maps lack independent noise in each channel. {_ADVICE}") from None
        cautions += self._check_family(reduced["checks"], sources)
        estimate = self.robust(reduced.__getitem__)
        assert estimate.posterior and estimate.interval
        spectra = {
            "cl": estimate.cl[0],
            "cl_lo68": estimate.interval[0][0],
            "cl_hi68": estimate.interval[1][0],
        }
        spectra["cl_ilc"] = reduced["cl_ilc"][0]
        summary, weights = estimate.posterior.summary(), reduced["weights"][0]
        cleaned = self.observatory.sphere.synthesize(combine(weights, alm))
        cleaned[self.observatory.mask_weights == 0] = np.nan
        r = {name: float(summary[name][0]) for name in QUANTILES}
        density, detected = estimate.posterior.density[0], bool(summary["detected"][0])
        if (end := density[-1] / density.max()) > DETECTION:
            cautions.append(
                f"The posterior is still at {end:.0%} of its peak where the prior ends, at r = {R_MAX}. "
                "So the prior sets the upper limits, and r may be higher."
            )
        return Measurement(
            spectra, density, r, detected, weights, cleaned, sources, self._assumptions(sky), cautions
        )


def _headline(found: Measurement) -> str:
    if not found.detected:
        return f"r < {found.r['upper95']:.2g} at 95%. Tensor modes are not detected at 3 sigma."
    return (
        "r = {median:.3g}, with 68% in {lo68:.3g} to {hi68:.3g} and 95% in {lo95:.3g} to {hi95:.3g}.".format(
            **found.r
        )
    )


def result_page(analyst: Analyst, found: Measurement) -> Page:
    observatory, job = analyst.observatory, analyst.observatory.job
    prior = PRIORS[job.simulation.r_prior].description
    theory = {
        f"theory, r = {r:.2g}": analyst.theory.spectrum(r, lensing=job.sky.lensing)
        for r in (found.r["median"], 0)
    }
    channels = {
        "channel": observatory.instrument.labels,
        "file": list(map(str, found.sources)),
        "weight": found.weights.tolist(),
    }
    posterior = forecast_figures.posterior_of_r(found.density, found.r)
    spectrum = forecast_figures.measured_spectrum(observatory.ell, found.spectra, theory)
    sections = [
        Section(
            "r",
            [
                Figure("posterior", "The posterior of r, under a flat prior on 0 to 0.1.", posterior),
                pd.DataFrame([found.r]),
            ],
        ),
        Section(
            "Spectrum",
            [
                Figure(
                    "spectrum",
                    "The full-sky BB spectrum of this sky, with beams and any mask divided out.",
                    spectrum,
                ),
            ],
        ),
        Section(
            "Cleaned map",
            [
                Figure(
                    "map",
                    "The pixel ILC's B map in µK_CMB, noise included.",
                    figures.sky_maps({"": found.cleaned}),
                ),
                pd.DataFrame(channels),
            ],
        ),
    ]
    cards = {
        "FWHM": (60 * job.sky.beam_fwhm_deg, "arcmin; pixel window applied"),
        "BANDLIM": observatory.lmax,
    }
    cleaned = encode_maps({"B_MODE": np.nan_to_num(found.cleaned, nan=UNSEEN)}, cards | {"BAD_DATA": UNSEEN})
    result = {name: values.tolist() for name, values in ({"ell": observatory.ell} | found.spectra).items()}
    result |= {
        "r": found.r,
        "detected": found.detected,
        "units": "uK_CMB^2",
        "cl_prior": prior,
        "channels": channels,
    }
    return Page(
        title="B modes of your sky",
        headline=_headline(found),
        sections=sections,
        assumptions=found.assumptions,
        cautions=found.cautions,
        result=result,
        attachments={"cleaned_b.fits": cleaned},
    )
