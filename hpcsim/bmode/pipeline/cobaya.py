"""The likelihoods of a cleaned sky and of cross-spectra, for Cobaya. docs/python.md shows their use."""

from pathlib import Path
from typing import Any

import numpy as np
from cobaya.likelihood import Likelihood as CobayaLikelihood

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.likelihood.cross import CrossFit
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.bmode.pipeline.fit.settings import fit_settings
from hpcsim.bmode.pipeline.fit.steps import find_fit
from hpcsim.bmode.theory import CAMB_LMAX


class BModes(CobayaLikelihood):
    """`file` is the likelihood.safetensors of a result. The error's levels and the gain are integrated out."""

    type = "CMB"
    file: str = ""

    def initialize(self) -> None:
        self._likelihood = Likelihood(CleanedSky.read(Path(self.file).expanduser()))

    def get_requirements(self) -> dict[str, Any]:
        return {"Cl": {"bb": CAMB_LMAX}}  # far beyond the data, or a theory's lensing would come out low

    def logp(self, **_: float) -> float:
        cl = self.provider.get_Cl(ell_factor=False, units="muK2")["bb"]
        return self._likelihood(cl[LMIN : self._likelihood.sky.scales.edges[-1]])


def _prior(mean: float, sigma: float, low: float, high: float) -> dict[str, Any]:
    if np.isinf(sigma):
        return {"min": low, "max": high}
    return {
        "dist": "truncnorm",
        "a": (low - mean) / sigma,
        "b": (high - mean) / sigma,
        "loc": mean,
        "scale": sigma,
    }


class CrossSpectra(CobayaLikelihood):
    """`file` and `settings` are those of `hpcsim.api.fit`. It brings the foregrounds' parameters, with their priors."""

    type = "CMB"
    file: str = ""
    settings: dict[str, Any] | None = None

    @staticmethod
    def _find(file: str, settings: dict[str, Any] | None) -> CrossFit:
        return find_fit(Path(file).expanduser(), fit_settings(settings or ()))

    @classmethod
    def get_modified_defaults(cls, defaults: dict[str, Any], input_options: Any = None) -> dict[str, Any]:
        fit = cls._find(input_options.get("file", ""), input_options.get("settings"))
        sky, widths = fit.peak.sky, fit.peak.precision.diagonal() ** -0.5
        columns = np.array([fit.peak.point, widths, sky.mean, sky.sigma, sky.low, sky.high]).T.tolist()
        parameters = {
            name: {
                "prior": _prior(*prior),
                "ref": {"dist": "norm", "loc": best, "scale": width},
                "proposal": width,
            }
            for name, (best, width, *prior) in zip(fit.names[2:], columns[2:], strict=True)
        }
        return defaults | {"params": parameters}

    def initialize(self) -> None:
        self._peak = self._find(self.file, self.settings).peak

    def get_requirements(self) -> dict[str, Any]:
        return {"Cl": {"bb": max(CAMB_LMAX, int(self._peak.sky.spectra.multipoles[-1]))}}

    def logp(self, **values: float) -> float:
        sky, (r, lensing) = self._peak.sky, self._peak.point[:2]
        theory = sky.spectra.binned(self.provider.get_Cl(ell_factor=False, units="muK2")["bb"][LMIN:])
        excess = theory - sky.spectra.binned(r * sky.templates.tensors + lensing * sky.templates.lensing)
        point = np.array([[r, lensing, *(values[name] for name in sky.names[2:])]])
        return float(np.nan_to_num(-self._peak.marginal_chi_square(point, excess)[0] / 2, nan=-np.inf))
