"""From observed skies to ILC spectra and network inputs: the same for simulations and for a user's maps."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from hpcsim.bmode.features import Features
from hpcsim.bmode.harmonics import LMIN, cross_spectra, per_mode, spectrum
from hpcsim.bmode.ilc import bin_edges, combine, covariance, harmonic_weights, ilc_weights, moment_spectra
from hpcsim.bmode.mask import Mask
from hpcsim.bmode.needlets import needlet_ilc
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.simulation import blocks
from hpcsim.bmode.skies import Batch, Skies

Arrays = dict[str, np.ndarray]
_BLOCKS_AT_ONCE = 10


class Reducer:
    """`window` is from ell = 0. `methods` are the ILCs to make beside the pixel ILC."""

    def __init__(self, observatory: Observatory, window: np.ndarray, methods: Sequence[str] = ()) -> None:
        self.observatory, self.methods = observatory, methods
        self._window, self._mode_window = window[LMIN:], per_mode(window[LMIN:])
        self.mask = Mask(observatory.mask_weights, observatory.lmax) if observatory.is_masked else None

    @cached_property
    def _features(self) -> Features:
        return Features(self.observatory)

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
        return out | (self._further(analyze(maps)) if self._goes_further else {})

    def from_harmonics(self, alm: np.ndarray) -> Arrays:
        """Full-sky harmonics (sky, channel, mode) under the window, in float64."""
        if self.mask:
            alm = self.mask.apply(alm / self._mode_window) * self._mode_window
        matrix = covariance(alm) * (alm.shape[-1] / (4 * np.pi))  # the mean over the sphere, by Parseval
        weights = ilc_weights(matrix)
        cl = self.spectrum(combine(weights, alm))
        out = {"covariance": matrix, "weights": weights, "cl_ilc": self._corrected(cl)}
        out |= {"pseudo_cl_ilc": cl} if self.mask else {}
        return out | (self._further(alm) if self._goes_further else {})

    @property
    def _goes_further(self) -> bool:
        return self.observatory.job.has_robust or bool(self.methods)

    def _further(self, alm: np.ndarray) -> Arrays:
        observatory, instrument = self.observatory, self.observatory.instrument
        alm = alm * (1 / self._mode_window)
        spectra = cross_spectra(alm)
        out = self._features(alm, spectra) if observatory.job.has_robust else {}
        for method in self.methods:
            if method == "needlet":
                bias = observatory.job.ilc.needlet_bias
                cl = spectrum(needlet_ilc(alm, observatory.nside, bias=bias))
            else:
                nulls = moment_spectra(instrument) if method == "constrained" else None
                weights = harmonic_weights(spectra, bin_edges(observatory.lmax, len(instrument)), nulls)
                cl = np.einsum("slc,slcd,sld->sl", weights, spectra, weights)
                out[f"noise_{method}"] = np.einsum("slc,cl->sl", weights**2, observatory.noise)
            out[f"cl_{method}"] = self._corrected(cl)
        return out


def _reduce_batches(reducer: Reducer, skies: Skies, batches: Iterable[Batch]) -> Arrays:
    reduce = reducer.from_maps if skies.are_maps else reducer.from_harmonics
    parts = []
    for batch in batches:
        views = [reduce(batch.observed(view)) for view in range(len(batch.views))]
        part = _joined(np.stack, views, axis=1) if skies.set.crossed else views[0]
        parts.append(part | {"cmb": batch.cmb})
    out = _joined(np.concatenate, parts)
    for samples, name in (("cmb", "cl_true"), ("ilc_map", "cl_ilc")):
        if samples in out:
            out[name] = reducer.spectrum(skies.harmonics(out.pop(samples)))
    return out


def _joined(join: Callable[..., np.ndarray], parts: Sequence[Arrays], axis: int = 0) -> Arrays:
    return {key: join([part[key] for part in parts], axis=axis) for key in parts[0]}


def reduce_rows(reducer: Reducer, skies: Skies, rows: range) -> Arrays:
    """The reduced arrays of stored realizations. In a crossed set, the second axis is the foreground."""
    batches = skies.batches(rows)
    parts = [
        _reduce_batches(reducer, skies, islice(batches, _BLOCKS_AT_ONCE))
        for _ in blocks(rows)[::_BLOCKS_AT_ONCE]
    ]
    return _joined(np.concatenate, parts) | {"r": skies.read("r", rows), "split": skies.set.split(rows)}
