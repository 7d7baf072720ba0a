"""`hpcsim fit`: r from a file of cross-spectra, with no run."""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hpcsim.bmode.inference.likelihood.cross import CrossFit, FitOptions, fit_spectra
from hpcsim.bmode.inference.likelihood.foregrounds import MODELS, Bands, Foregrounds, Prior, Values
from hpcsim.bmode.inference.likelihood.peak import Templates
from hpcsim.bmode.io.spectra.checks import checked
from hpcsim.bmode.io.spectra.cosmomc import read_camb_bb, read_dataset
from hpcsim.bmode.io.spectra.sacc import read_sacc
from hpcsim.bmode.pipeline.fit.settings import FitSettings
from hpcsim.bmode.sky.cross import CrossSpectra, as_pairs
from hpcsim.bmode.theory import CAMB_LMAX, compute_theory
from hpcsim.engine.arrays import cached
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import sha256
from hpcsim.engine.job import input_files, plain
from hpcsim.engine.parts import Part, blaming

if TYPE_CHECKING:
    import xarray as xr


class OwnForegrounds:
    """A user's part, whose `cross_spectra(ell, observe, **parameters)` gives D_ell (ell, channel, channel)."""

    departures = 0

    def __init__(self, part: Part, spectra: CrossSpectra) -> None:
        self.priors = {name: Prior.flat(*ends) for name, ends in part.ranges.items()}
        self._model, self._spectra, self._bands = part.build("cross_spectra"), spectra, Bands(spectra)
        self._name = type(self._model).__name__

    def _observe(self, law: Callable[[float], float]) -> np.ndarray:
        """What each channel sees, in µK_CMB, of `law(ghz)` in µK_RJ."""
        return np.array([law(ghz) for ghz in self._bands.ghz.tolist()]) @ self._bands.weights

    def _one(self, parameters: dict[str, float]) -> np.ndarray:
        ell, channels = self._spectra.multipoles, len(self._spectra.labels)
        with blaming(f"{self._name}.cross_spectra"):
            dl = np.asarray(self._model.cross_spectra(ell, self._observe, **parameters), float)
        if dl.shape != (shape := (len(ell), channels, channels)):
            raise UserError(f"{self._name}.cross_spectra gave the shape {dl.shape}. It should be {shape}.")
        if not np.isfinite(dl).all():
            raise UserError(f"{self._name}.cross_spectra is not finite at {parameters}. Narrow its ranges.")
        return np.vecdot(self._spectra.windows, as_pairs(dl).T * (2 * np.pi / (ell * (ell + 1))))

    def __call__(self, values: Values, departures: np.ndarray, /) -> np.ndarray:
        samples = range(len(departures))
        return np.array([self._one({name: own[at].item() for name, own in values.items()}) for at in samples])


def read_spectra(path: Path, settings: FitSettings) -> CrossSpectra:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a SACC file, or a CosmoMC .dataset.")
    beside = {
        name: own.path for name in ("noise", "fiducial", "covariance") if (own := getattr(settings, name))
    }
    if path.suffix.lower() != ".dataset":
        spectra = read_sacc(path, settings.channels, beside)
    elif beside:
        raise UserError(f"{min(beside)} is a key for SACC files. A data set such as {path} names its own.")
    else:
        spectra = read_dataset(path, settings.channels)
    return checked(path, spectra, settings.lmin, np.inf if settings.lmax is None else settings.lmax)


def _templates(settings: FitSettings, lmax: int) -> Templates:
    if settings.templates:
        lensing, both = (read_camb_bb(file.path, lmax) for file in settings.templates)
        if not (lensing.min() > 0 and (both - lensing).sum() > lensing.sum()):
            raise UserError(
                "templates should be lensed BB for r = 0 and then for r = 1, each in the fourth column."
            )
        return Templates(lensing, both - lensing)
    if lmax > CAMB_LMAX:
        raise UserError(f"The windows reach ell = {lmax}, and the theory {CAMB_LMAX}. Give longer templates.")
    cosmology = settings.cosmology.model_dump()
    key = [lmax, cosmology, version("camb")]
    return Templates(
        *cached("templates", key, lambda: {"cl": compute_theory(lmax, **cosmology).terms[:2]})["cl"]
    )


def find_fit(path: Path, settings: FitSettings) -> CrossFit:
    spectra, part = read_spectra(path, settings), settings.parts.get(settings.foregrounds)
    foregrounds: Callable[[CrossSpectra], Foregrounds]
    foregrounds = partial(OwnForegrounds, part) if part else MODELS[settings.foregrounds]
    options = FitOptions(
        foregrounds=foregrounds,
        priors={name: one.prior for name, one in settings.priors.items()},
        lensing=1.0 if settings.lensing == "free" else settings.lensing,
        is_lensing_free=settings.lensing == "free",
        r_max=settings.r_max,
    )
    return fit_spectra(spectra, _templates(settings, int(spectra.multipoles[-1])), options)


def _assumptions(fit: CrossFit, settings: FitSettings) -> list[str]:
    theory = "the templates" if settings.templates else "CAMB, with n_t = 0 and r at k = 0.05/Mpc"
    lensing = "is fitted" if fit.options.is_lensing_free else "is fixed"
    return [
        f"The likelihood is {fit.peak.sky.residuals.name}, with the covariance as it was given. The spectra are in "
        "µK_CMB², with no noise bias, and their windows hold any beam and filter. Bands and gains are exact.",
        f"The CMB is lensing plus tensors from {theory}, with r flat on 0 to {settings.r_max:g}. The lensing "
        f"amplitude {lensing}, and r_fixed_lensing takes {fit.options.lensing:g}.",
        f"The foregrounds follow the model {settings.foregrounds}.",
    ]


def fit_file(path: Path, settings: FitSettings) -> xr.Dataset:
    from hpcsim.bmode.inference.likelihood.samples import sample_posteriors
    from hpcsim.bmode.report.fit_summary import summarise

    try:
        fit = find_fit(path, settings)
        sampled = sample_posteriors(fit, np.random.default_rng(settings.seed), effective=settings.samples)
        result = summarise(fit, sampled, wanted=settings.samples)
    except np.linalg.LinAlgError:
        raise UserError(
            f"The model {settings.foregrounds} cannot be fitted to {path}. Check that its spectra are in µK_CMB², "
            "that its windows act on C_ell, and that the priors allow a real sky."
        ) from None
    origin = {
        "files": {path.name: sha256(path)} | {one.path.name: one.checksum for one in input_files(settings)},
        "settings": plain(settings),
        "versions": {name: version(name) for name in ("hpcsim-cosmo", "camb", "numpy", "sacc")},
    }
    return result.assign_attrs(
        source=path.name, origin=json.dumps(origin, indent=1), assumptions=_assumptions(fit, settings)
    )
