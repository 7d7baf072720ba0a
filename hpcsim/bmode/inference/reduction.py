"""From observed skies to ILC spectra: the same for simulations and for a user's maps."""

from collections.abc import Sequence

import numpy as np

from hpcsim.bmode.harmonics import LMIN, cross_spectra, per_mode, spectrum
from hpcsim.bmode.ilc import bin_edges, combine, covariance, harmonic_weights, ilc_weights, moment_spectra
from hpcsim.bmode.needlets import needlet_ilc
from hpcsim.bmode.sky.footprint import Mask
from hpcsim.bmode.sky.observatory import Observatory

Arrays = dict[str, np.ndarray]


class Reducer:
    """`window` is from ell = 0. `methods` are the ILCs to make beside the pixel ILC."""

    def __init__(
        self,
        observatory: Observatory,
        window: np.ndarray,
        *,
        methods: Sequence[str] = (),
        needlet_bias: float = 0.05,
    ) -> None:
        self.observatory, self.methods, self.needlet_bias = observatory, methods, needlet_bias
        self._window, self._mode_window = window[LMIN:], per_mode(window[LMIN:])
        self.mask = Mask(observatory.mask_weights, observatory.lmax) if observatory.is_masked else None

    def spectrum(self, alm: np.ndarray) -> np.ndarray:
        return spectrum(alm) / self._window**2

    def _corrected(self, cl: np.ndarray) -> np.ndarray:
        return self.mask.correct(cl) if self.mask else cl

    def from_maps(self, maps: np.ndarray) -> Arrays:
        """Maps (sky, channel, pixel) under the window, in float64.

        Without a mask, `ilc_map` stands for `cl_ilc`: analysis is much quicker for many maps at once.
        """
        analyze = self.observatory.sphere.analyze
        if self.mask:
            return self.from_harmonics(analyze(maps))
        matrix = covariance(maps)
        weights = ilc_weights(matrix)
        out = {"covariance": matrix, "weights": weights, "ilc_map": combine(weights, maps)}
        return out | (self._further(analyze(maps)) if self.methods else {})

    def from_harmonics(self, alm: np.ndarray) -> Arrays:
        """Full-sky harmonics (sky, channel, mode) under the window, in float64."""
        if self.mask:
            alm = self.mask.apply(alm / self._mode_window) * self._mode_window
        matrix = covariance(alm) * (alm.shape[-1] / (4 * np.pi))  # the mean over the sphere, by Parseval
        weights = ilc_weights(matrix)
        cl = self.spectrum(combine(weights, alm))
        out = {"covariance": matrix, "weights": weights, "cl_ilc": self._corrected(cl)}
        out |= {"pseudo_cl_ilc": cl} if self.mask else {}
        return out | (self._further(alm) if self.methods else {})

    def _further(self, alm: np.ndarray) -> Arrays:
        observatory, instrument = self.observatory, self.observatory.instrument
        alm = alm * (1 / self._mode_window)
        spectra = cross_spectra(alm)
        out = {}
        for method in self.methods:
            if method == "needlet":
                cl = spectrum(needlet_ilc(alm, observatory.nside, bias=self.needlet_bias))
            else:
                nulls = moment_spectra(instrument) if method == "constrained" else None
                weights = harmonic_weights(spectra, bin_edges(observatory.lmax, len(instrument)), nulls)
                cl = np.einsum("slc,slcd,sld->sl", weights, spectra, weights)
                out[f"noise_{method}"] = np.einsum("slc,cl->sl", weights**2, observatory.noise)
            out[f"cl_{method}"] = self._corrected(cl)
        return out
