"""The files of a channel's measured band and beam, checked against its row of the table."""

import re
from pathlib import Path

import numpy as np

from hpcsim.bmode.emission import cmb_spectrum, dust_spectrum, synchrotron_spectrum
from hpcsim.engine.errors import UserError
from hpcsim.engine.text.tables import FREE_TEXT, plain, read_table

_TO_RADIANCE = {"": 0, "radiance": 0, "rj": -2}  # the power of frequency that turns a response into one to it
_AXES = r"(freq|frequency|nu|f)?(ghz)?(?<=.)|ell|l|multipole"
_OFF_CENTRE = (
    0.25  # how far a band may lie from its channel's frequency; its tails start as far beyond its edges
)
_EDGE = 0.1  # of the peak response
_STEP = 0.002  # in ln(frequency), at which the trapezoid rule integrates dust to 1e-5
_SAME_RESPONSE = 1e-3  # samples that come this near the linear band are kept: no band is measured better
_TAILS_RESPONSE = 0.01  # what noise in the tails may do to the response to a foreground
_ROUGH = 0.2  # the mean step between samples over their mean size; a true leak is smoother
# A beam's ln B_ell may be 40% off the Gaussian's, or 20% in width; B squared is 100% off. Sidelobes take 2% more.
_BEAM_SHAPE, _SIDELOBES = 0.4, 0.02


def _curve(path: Path, content: str, *, may_step: bool = False) -> tuple[np.ndarray, str]:
    """(2, sample), rising in the column that is named as the axis, or else in the first; and the other's name."""
    table = read_table(path)
    names = [plain(name) for name in table.columns or [""] * table.width]
    columns = [index for index, name in enumerate(names) if name not in FREE_TEXT]
    if len(columns) != 2:
        raise UserError(f"{path} has {len(columns)} columns. Give two: {content}.")
    columns.sort(key=lambda index: not re.fullmatch(_AXES, names[index]))
    curve = np.array([table.numbers(index) for index in columns])
    if len(blank := np.flatnonzero(np.isnan(curve).any(axis=0))):
        raise UserError(f"{path}, line {table.lines[blank[0]]}: a value is missing. Give {content}.")
    curve = curve[:, :: -1 if curve[0, 0] > curve[0, -1] else 1]
    # At a step, only the order of the rows tells which of two values comes first.
    count, is_in_order = len(set(curve[0])), (np.diff(curve[0]) >= 0).all()
    if count < 2 or (count < len(curve[0]) and not (may_step and is_in_order)):
        raise UserError(f"{path} has a single row, or repeats a value in its first column. Give {content}.")
    return curve[:, np.argsort(curve[0], kind="stable")], table.name(columns[1])


def _refined(ghz: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The same band, linear between its samples, with more of them."""
    counts = np.ceil(np.diff(ghz) / ghz[1:] / _STEP).astype(int).clip(1)
    places = np.append(0, np.repeat(1 / counts, counts).cumsum())
    return np.array([np.interp(places, np.arange(len(ghz)), values) for values in (ghz, response)])


def _foregrounds(ghz: np.ndarray, response: np.ndarray) -> np.ndarray:
    """What a response to radiance sees of dust and of synchrotron, over what it sees of the CMB."""
    laws = [[dust_spectrum(value), synchrotron_spectrum(value)] for value in ghz.tolist()]
    weights = response * ghz**2
    return np.trapezoid(weights * np.transpose(laws), ghz) / np.trapezoid(weights * cmb_spectrum(ghz), ghz)


def _check_tails(path: Path, ghz: np.ndarray, response: np.ndarray, is_core: np.ndarray) -> None:
    tails = response[~is_core]
    is_noise = (tails < 0).any() or abs(np.diff(tails)).sum() > _ROUGH * tails.sum()
    change = abs(_foregrounds(ghz, response) / _foregrounds(ghz, response * is_core) - 1).max()
    if is_noise and change > _TAILS_RESPONSE:
        raise UserError(
            f"{path} has noise outside {ghz[is_core][0]:.4g} to {ghz[is_core][-1]:.4g} GHz, which changes its "
            f"response to foregrounds by {change:.0%}. Cut the band to that range, or set its tails to 0."
        )


def read_band(path: Path, convention: str, centre: float, *, as_sampled: bool) -> tuple[np.ndarray, bool]:
    """(GHz and the response to radiance, sample), and whether samples had to be put between the file's."""
    curve, name = _curve(path, "GHz and the response", may_step=True)
    if (power := _TO_RADIANCE.get(plain(convention))) is None:
        raise UserError(f"bandpass_convention = {convention!r} for {path} is unknown. Use radiance or RJ.")
    low, peak = curve[1].min(), curve[1].max()
    if peak <= 0 or low < -0.2 * peak or (re.search(r"(?i)(\b|_)dB[im]?\b", name) and not as_sampled):
        raise UserError(f"{path} has {name!r} from {low:g} to {peak:g}. Give a linear response, not dB.")
    ghz, response = curve[:, curve[0] > 0]
    samples = np.array([ghz, response * ghz**power])
    if as_sampled:
        return samples, False
    if len(passed := ghz[response > _EDGE * peak]) == 0 or len(set(ghz)) < 2:
        raise UserError(f"{path} has no band at positive frequencies. Give GHz and the response.")
    ghz, response = _refined(ghz, response)
    is_core = (ghz >= passed[0] / (1 + _OFF_CENTRE)) & (ghz <= passed[-1] * (1 + _OFF_CENTRE))
    mean = np.trapezoid(ghz * response * is_core, ghz) / np.trapezoid(response * is_core, ghz)
    if not abs(mean / centre - 1) <= _OFF_CENTRE:
        raise UserError(
            f"{path} is centred on {mean:.4g}, and its channel on {centre:g} GHz. Give its band in GHz."
        )
    linear = np.array([ghz, response * ghz**power])
    _check_tails(path, ghz, linear[1], is_core)
    is_coarse = abs(_foregrounds(*samples) / _foregrounds(*linear) - 1).max() > _SAME_RESPONSE
    return (linear, True) if is_coarse else (samples, False)


def read_beam(path: Path, fwhm_arcmin: float) -> np.ndarray:
    """B_ell from ell = 0. Unless the width is 0, B_ell must be near its Gaussian where that has fallen to half."""
    from scipy.interpolate import CubicSpline

    ell, beam = _curve(path, "ell and B_ell")[0]
    known = (ell >= 2) | (beam > 0)  # a polarized beam may start with zeros
    ell, beam = ell[known], beam[known]
    if len(ell) < 2 or not 0 <= ell[0] <= 2 or ell[-1] > 1e5 or abs(beam[0] - 1) > 0.05:
        raise UserError(f"{path} does not start with a B_ell near 1 at ell = 2 or below. Give ell and B_ell.")
    every = CubicSpline(ell, beam)(ell := np.arange(int(ell[-1]) + 1))
    fall = ell * (ell + 1) * np.radians(fwhm_arcmin / 60) ** 2 / (16 * np.log(2))  # -ln B_ell of the Gaussian
    at = np.flatnonzero(fall <= np.log(2))[-1]
    room = _BEAM_SHAPE * fall[at] + _SIDELOBES
    if fwhm_arcmin and not np.exp(-room) < every[at] / beam[0] * np.exp(fall[at]) < np.exp(room):
        raise UserError(
            f"{path} has B_ell = {every[at]:.2f} at ell = {at}, where fwhm_arcmin = {fwhm_arcmin:g} gives "
            f"{np.exp(-fall[at]):.2f}. Mend one of them. The file holds the amplitude against ell, not its square, "
            "nor a profile in angle."
        )
    return every
