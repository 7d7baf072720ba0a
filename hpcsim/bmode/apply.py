"""A run's reduction and its estimator `robust`, applied to a user's sky."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from healpy import UNSEEN

from hpcsim.bmode import figures, forecast_figures
from hpcsim.bmode.estimators import Robust
from hpcsim.bmode.features import check_names
from hpcsim.bmode.fits import encode_maps
from hpcsim.bmode.harmonics import LMIN, per_mode
from hpcsim.bmode.ilc import combine
from hpcsim.bmode.observations import read_channels
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.posterior import QUANTILES
from hpcsim.bmode.priors import PRIORS
from hpcsim.bmode.reduction import Reducer
from hpcsim.bmode.theory import R_MAX, Theory
from hpcsim.engine.errors import UserError
from hpcsim.engine.page import Figure, Page, Section
from hpcsim.engine.study import Results

_ADVICE = (
    "Check units, beams and which file is which channel, or train a run for this instrument. No r is given."
)


@dataclass(frozen=True)
class Measurement:
    spectra: dict[str, np.ndarray]  # cl, cl_lo68, cl_hi68 and cl_ilc, in µK²
    density: np.ndarray  # of r, on the cells of `posterior.cell_edges()`
    r: dict[str, float]  # each of QUANTILES
    detected: bool
    weights: np.ndarray
    cleaned: np.ndarray  # the pixel ILC's B map under the run's window, NaN where masked
    sources: Sequence[object]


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
        return self.measure(
            *read_channels(files, self.observatory.instrument, self.observatory.lmax, manifest)
        )

    def _refuse_strangers(self, excess: np.ndarray, sources: Sequence[object]) -> None:
        if not excess.any():
            return
        network, checks = self.robust.network, check_names(self.observatory.instrument)
        worst = np.argsort(-abs(excess) / (network.highest - network.lowest).numpy())[:2]
        findings = []
        for index in worst[excess[worst] != 0]:
            name, channels = checks[index]
            files = f" ({', '.join(str(sources[channel]) for channel in channels)})" if channels else ""
            side = "above" if excess[index] > 0 else "below"
            findings.append(f"{name}{files} is {np.exp(abs(excess[index])):.3g} times {side} what it allows")
        raise UserError(
            f"These maps lie outside what the model was trained on: {'; '.join(findings)}. {_ADVICE}"
        )

    def measure(self, alm: np.ndarray, sources: Sequence[object]) -> Measurement:
        """From full-sky B harmonics (channel, mode) in µK_CMB with no beam. `sources` name the channels."""
        alm = alm * per_mode(self._window[LMIN:])
        try:
            with np.errstate(divide="raise", invalid="raise"):
                reduced = self._reducer.from_harmonics(alm[None])
        except (FloatingPointError, np.linalg.LinAlgError):
            raise UserError(f"These maps lack independent noise in each channel. {_ADVICE}") from None
        self._refuse_strangers(self.robust.excess(reduced.__getitem__)[0], sources)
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
        return Measurement(spectra, density, r, detected, weights, cleaned, sources)


def _headline(found: Measurement) -> str:
    r = found.r
    if not found.detected:
        return f"r < {r['upper95']:.2g} at 95%. Tensor modes are not detected at 3 sigma."
    text = (
        "r = {median:.3g}, with 68% in {lo68:.3g} to {hi68:.3g} and 95% in {lo95:.3g} to {hi95:.3g}.".format(
            **r
        )
    )
    return text + f" The prior's end at {R_MAX} cuts this posterior." * bool(
        found.density[-1] > 0.1 * found.density.max()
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
                f"The intervals carry the training prior on r ({prior}). Both they and r take the lensing "
                f"power to be {job.sky.lensing:g} times the theory's.",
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
        result=result,
        attachments={"cleaned_b.fits": cleaned},
    )
