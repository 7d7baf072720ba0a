"""What cross-spectra must be, whichever file they came from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.linalg.lapack import dpotrf

from hpcsim.bmode.sky.cross import CrossSpectra, as_matrices
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import did_you_mean

_GHZ = 1, 3000  # between which a band lies
_ASYMMETRY = 1e-3  # of a correlation: what a text file's rounding can leave


def chosen_channels(path: Path, names: Sequence[str], channels: Sequence[str]) -> list[str]:
    """In the file's order."""
    if not names:
        raise UserError(f"{path} has no BB spectra.")
    if unknown := [one for one in channels if one not in names]:
        raise UserError(f"channels: {path} has no B map {unknown[0]!r}. {did_you_mean(unknown[0], names)}")
    return [name for name in names if name in channels or not channels]


def _place(spectra: CrossSpectra, index: int) -> str:
    number, pair = divmod(int(index), len(spectra.pair_labels))
    return f"{spectra.pair_labels[pair]} at ell = {spectra.ell[number]:.0f}"


def _check_bands_and_windows(path: Path, spectra: CrossSpectra) -> None:
    for label, (ghz, response) in zip(spectra.labels, spectra.bands, strict=True):
        seen = ghz[response != 0]
        if not (np.isfinite(response).all() and (np.diff(ghz) > 0).all() and np.trapezoid(response, ghz) > 0):
            raise UserError(
                f"{path}: the band of {label} should be a response above zero, at rising frequencies."
            )
        if not _GHZ[0] < (middle := np.median(seen)) < _GHZ[1]:
            raise UserError(
                f"{path}: the band of {label} lies at {middle:.3g} GHz. Check the frequencies' unit."
            )
    if len(empty := np.argwhere(~(abs(spectra.windows).sum(axis=-1) > 0))):
        number, pair = empty[0]
        raise UserError(
            f"{path}: the window of {spectra.pair_labels[pair]} in bin {number + 1} is zero or NaN."
        )


def _check_numbers(path: Path, spectra: CrossSpectra) -> None:
    named = {"band power": spectra.bandpowers, "noise": spectra.noise, "fiducial spectrum": spectra.fiducial}
    named["covariance"] = spectra.covariance.sum(axis=1)
    for what, values in named.items():
        if values is not None and len(wrong := np.flatnonzero(~np.isfinite(values))):
            raise UserError(f"{path}: the {what} of {_place(spectra, wrong[0])} is not a finite number.")
    if failure := dpotrf(spectra.covariance)[1]:
        raise UserError(
            f"{path}: the covariance is not positive definite, from {_place(spectra, failure - 1)} on. An estimate "
            "from fewer simulations than band powers never is: keep only its blocks of nearby bins."
        )
    sigma = spectra.sigma.ravel()
    if (
        skew := (abs(spectra.covariance - spectra.covariance.T) / sigma).max(axis=1) / sigma
    ).max() > _ASYMMETRY:
        raise UserError(f"{path}: the covariance is not symmetric at {_place(spectra, skew.argmax())}.")
    if spectra.noise is None or spectra.fiducial is None:
        return
    for what, values in (("measured", spectra.bandpowers), ("fiducial", spectra.fiducial)):
        if len(wrong := np.flatnonzero(np.linalg.eigvalsh(as_matrices(values + spectra.noise))[:, 0] <= 0)):
            raise UserError(
                f"{path}: at ell = {spectra.ell[wrong[0]]:.0f}, the {what} spectra plus the noise are not positive "
                "definite, as Hamimeche-Lewis needs. Check the noise, or leave that bin out with lmin or lmax."
            )


def _compact(spectra: CrossSpectra) -> CrossSpectra:
    """With shared windows held once, and independent bins apart, both of which make a fit faster."""
    (bins, count), windows = spectra.bandpowers.shape, spectra.windows
    windows = windows[:, :1] if (windows == windows[:, :1]).all() else windows
    windows = np.ascontiguousarray(windows[..., : np.flatnonzero(windows.any(axis=(0, 1)))[-1] + 1])
    blocks = np.einsum("ipiq->ipq", spectra.covariance.reshape(bins, count, bins, count)).copy()
    are_apart = np.count_nonzero(blocks) == np.count_nonzero(spectra.covariance)
    return replace(spectra, windows=windows, covariance=blocks if are_apart else spectra.covariance)


def checked(path: Path, spectra: CrossSpectra, lmin: float, lmax: float) -> CrossSpectra:
    """The bins whose centres lie in that range. The covariance comes as one matrix."""
    _check_bands_and_windows(path, spectra)
    ell = spectra.ell
    if len(bins := np.flatnonzero((lmin <= ell) & (ell <= lmax))) < 2:
        raise UserError(
            f"{path} has bins from ell = {ell.min():.0f} to {ell.max():.0f}, and lmin and lmax leave {len(bins)}. "
            "Telling r from lensing takes two or more."
        )
    spectra = spectra.select(range(len(spectra.labels)), bins.tolist())
    _check_numbers(path, spectra)
    return _compact(spectra)
