"""From observed skies to ILC spectra: the same for simulations and for a user's maps."""

from collections.abc import Sequence

import numpy as np

from hpcsim.bmode.harmonics import LMIN, count_modes, cross_spectra, per_mode, spectrum
from hpcsim.bmode.ilc import bin_edges, combine, covariance, harmonic_weights, ilc_weights, moment_spectra
from hpcsim.bmode.needlets import needlet_ilc
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.engine.device import fetch, put

Arrays = dict[str, np.ndarray]


def _pixel_ilc(skies: np.ndarray, unused: int = 0) -> list[np.ndarray]:
    """The covariance, the weights and the cleaned samples, computed on the rank's device."""
    samples = put(skies)
    weights = ilc_weights(matrix := covariance(samples[..., unused:]))
    return [fetch(array) for array in (matrix, weights, combine(weights, samples))]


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
        self._window = window[LMIN : observatory.lmax + 1]
        self._mode_window, self._unused = per_mode(self._window), count_modes(observatory.scales.lmin - 1)
        self._decoupling = observatory.scales.members @ observatory.coverage.decoupling(0)

    def spectrum(self, alm: np.ndarray) -> np.ndarray:
        return spectrum(alm[..., : len(self._mode_window)]) / self._window**2

    def _corrected(self, cl: np.ndarray) -> np.ndarray:
        return cl @ self._decoupling.T if self.observatory.cut else cl

    def from_maps(self, maps: np.ndarray) -> Arrays:
        """Maps (sky, channel, pixel) under the window, in float64.

        `ilc_map` may stand for `cl_ilc`: analysis is much quicker for many maps at once.
        """
        analyze = self.observatory.sphere.analyze
        if self._unused:
            return self.from_harmonics(analyze(maps))
        matrix, weights, cleaned = _pixel_ilc(maps)
        out = {"covariance": matrix, "weights": weights, "ilc_map": cleaned}
        return out | (self._further(analyze(maps)) if self.methods else {})

    def from_pure(self, alm: np.ndarray) -> Arrays:
        """Pure harmonics (sky, channel, mode) with no window."""
        return self.from_harmonics(alm * self._mode_window)

    def from_harmonics(self, alm: np.ndarray) -> Arrays:
        """The same under the window, in float64."""
        matrix, weights, cleaned = _pixel_ilc(alm, self._unused)
        matrix *= (alm.shape[-1] - self._unused) / (4 * np.pi)  # the mean over the sphere, by Parseval
        cl = self.spectrum(cleaned)
        out = {"covariance": matrix, "weights": weights, "cl_ilc": self._corrected(cl)}
        out |= {"pseudo_cl_ilc": cl} if self.observatory.cut else {}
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
