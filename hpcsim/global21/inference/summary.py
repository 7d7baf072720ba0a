"""What a result says of a fit: the verdict under each prior, the posterior, the flaws, and the tests of the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats
from scipy.optimize import least_squares

from hpcsim.engine.report.intervals import LIMITS, POOR_FIT, QUANTILES
from hpcsim.global21.inference.fit import DETECTED, Fit
from hpcsim.global21.inference.flaws import APERIODIC, DEFAULT, KINDS
from hpcsim.global21.inference.likelihood import Likelihood
from hpcsim.global21.inference.marginal import Marginal
from hpcsim.global21.inference.posterior import best_fit

SAMPLES = 4000
_FLAW_DRAWS, _STATE_DRAWS = 40, 200
_LAGS = 8  # of the residuals' autocorrelation
_DISAGREE = 0.01  # a p-value
_AT_EDGE = 0.005  # of a range
_MOST_NOISE = 1.5  # over the roughness. Every prior widens with the noise, so a wrong model can hide in it
_UNDETECTED = (
    "No signal is detected, so the parameters say only what a signal could be, and the best fit nothing."
)
_UNCONVERGED = "The sampler did not converge, so ln_bayes may be too low and intervals too narrow."


def summarised(values: np.ndarray, best: np.ndarray, axis: str) -> xr.DataArray:
    """Each of QUANTILES of samples (sample, axis), and the `best_fit`."""
    table = np.vstack([np.quantile(values, list(QUANTILES.values()), axis=0), best])
    return xr.DataArray(table.T, {"statistic": [*QUANTILES, "best_fit"]}, (axis, "statistic"))


def _brief(fit: Fit) -> dict[str, Any]:
    depths = np.quantile(fit.family.depth_k(fit.unit), list(LIMITS.values()))
    limits = {f"depth_{name}": float(depth) for name, depth in zip(LIMITS, depths, strict=True)}
    return {"verdict": fit.verdict, "ln_bayes": fit.ln_bayes, **limits}


def _columns(rows: Sequence[Mapping[str, Any]], axis: str) -> dict[str, tuple[str, list[object]]]:
    return {f"{axis}_{name}": (axis, [row[name] for row in rows]) for name in (rows[0] if rows else ())}


def residual_p_value(whitened: np.ndarray) -> float:
    """Of (bin, channel), with 0 for no data: the lesser of Ljung and Box's test and that of the largest value."""
    count, lags = np.count_nonzero(whitened), np.arange(1, _LAGS + 1)
    unit = whitened / np.sqrt(np.sum(whitened**2) / count)
    # Only correlations above zero count, since fitting smooth curves leaves some below.
    sums = np.array([np.sum(unit[:, lag:] * unit[:, :-lag]) for lag in lags]).clip(0)
    correlated = stats.chi2.sf(np.sum(sums**2 / (count - lags * len(unit))), _LAGS)
    return float(min(2 * min(correlated, 2 * count * stats.norm.sf(abs(unit).max())), 1))


def agreement(joint: Fit, alone: Sequence[Fit]) -> dict[str, Any]:
    """The suspiciousness of Handley & Lemos (2019), which unlike the evidence ratio does not rest on the prior."""
    together, *apart = (
        one.likelihood.log_likelihood(one.family.amplitudes(one.unit[:_STATE_DRAWS])).mean()
        for one in (joint, *alone)
    )
    freedom = joint.family.size * (len(alone) - 1)
    p_value = float(stats.chi2.sf(freedom - 2 * (together - sum(apart)), freedom))
    return {
        "agree": p_value > _DISAGREE,
        "p_value": p_value,
        "ln_ratio": joint.ln_with - sum(one.ln_with for one in alone),
    }


def _least_squares(fit: Fit) -> np.ndarray:
    """The signal's place in the cube, with the first model of each foreground and no flaw."""
    power, axes = np.linalg.eigh(sum(one.gram[0] for one in fit.likelihood.marginals))
    root = axes * np.sqrt(power.clip(0))

    def residuals(unit: np.ndarray) -> np.ndarray:
        return fit.family.amplitudes(unit) @ root[:-1] - root[-1]

    starts = fit.unit[np.sum(residuals(fit.unit) ** 2, axis=1).argsort()[:4]]
    return min(
        (least_squares(residuals, start, bounds=(0, 1)) for start in starts), key=lambda one: one.cost
    ).x


def _described(
    fit: Fit, marginal: Marginal, best: np.ndarray, rng: np.random.Generator
) -> tuple[dict[str, Any], dict[str, np.ndarray], np.ndarray]:
    """One measurement's numbers, its curves in the mean of its bins, and draws (draw, channel) of its flaw."""
    own, noise, family = marginal.measurement, marginal.covariances.noise, fit.family
    amplitudes = family.amplitudes(fit.unit[:_STATE_DRAWS])
    shapes = family.shapes_k(own.frequency_mhz) * own.gain
    blocks, sizes = marginal.draw_states(amplitudes, rng)
    some = amplitudes[:_FLAW_DRAWS]
    foregrounds, flaws = np.swapaxes(list(map(marginal.explain, some, blocks, sizes, strict=False)), 0, 1)
    left = noise.whiten((own.spectra_k - foregrounds - flaws).mean(axis=0) - some.mean(axis=0) @ shapes)
    whole = np.column_stack([amplitudes, np.full(len(amplitudes), -1)])
    chi2 = np.median(np.vecdot(whole, np.matvec(marginal.forms(blocks, sizes), whole)))
    level = np.sqrt(chi2 / noise.count / (1 - noise.correlation**2))
    kinds = {kind.replace(" ", "_"): marginal.kinds[blocks] == index for index, kind in enumerate(KINDS)}
    numbers = {
        "noise_mK": 1000 * level * noise.of_mean_k,
        "noise_correlation": noise.correlation,
        "noise_over_roughness": np.sqrt(chi2 / noise.count) * noise.of_mean_k / own.noise.of_mean_k,
        **{f"probability_of_{kind}": drawn.mean() for kind, drawn in kinds.items() if kind != "none"},
        "probability_of_widest": np.mean(marginal.bases[blocks] // len(APERIODIC) == len(own.widths_k) - 1),
        "flaw_rms_mK": 1000 * np.sqrt(np.mean(noise.mean_of_bins(flaws) ** 2)),
        "p_value": residual_p_value(left.reshape(own.spectra_k.shape)),
    }
    signals = {"residual": family.amplitudes(best), "residual_without_signal": 0 * amplitudes[0]}
    curves = {
        name: noise.mean_of_bins(own.spectra_k - marginal.explain(one, 0, 0)[0] - one @ shapes)
        for name, one in signals.items()
    }
    curves |= {
        "spectrum": noise.mean_of_bins(own.spectra_k),
        "noise": level * np.sum(noise.sigma_k**-2.0, axis=0) ** -0.5,
    }
    return numbers, curves, noise.mean_of_bins(flaws)


def _in_the_jobs_form(
    plain: Likelihood, signals: np.ndarray, curves: dict[str, np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Of one spectrum: samples and the least squares of all the job's parameters. It puts their residuals in `curves`.

    The foreground and the antenna are those that fit once a row's own signal is taken away.
    """
    experiment, spectrum = plain.experiment, curves["spectrum"]
    scale = np.sqrt(np.mean(experiment.lowest_noise_k(spectrum) ** -2) / np.mean(curves["noise"] ** -2))
    scale *= np.sqrt(plain.degrees_of_freedom / rng.chisquare(plain.degrees_of_freedom, (len(signals), 1)))
    scatter = scale * rng.standard_normal((len(signals), len(plain.directions)))
    nuisances = plain.nuisances(plain.modes.amplitudes(experiment, signals)[None], scatter)[0]
    best = best_fit(plain, np.vstack([signals, experiment.from_unit(rng.random(signals.shape))]))
    none = plain.nuisances(-(plain.modes.mean_at_nodes_k @ plain.modes.from_nodes)[None, None])[0, 0]
    curves["residual"] = spectrum - experiment.spectrum_k(best)
    curves["residual_without_signal"] = spectrum - experiment.foreground_k(none) * experiment.gain(none)
    levels = [low * scale for low, _ in experiment.noise.ranges.values()]
    return np.hstack([signals, *levels, nuisances]), best


def _cautions(fits: Mapping[str, Fit], best: np.ndarray, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    fit = fits[DEFAULT]
    names, unit = np.array(list(fit.family.experiment.signal_ranges)), fit.unit
    at_edge = names[abs(best - 0.5) > 0.5 - _AT_EDGE]
    pressed = names[abs(unit.mean(0) - 0.5) > 0.5 - 1.4 * unit.std(0)]
    doubting = "; ".join(name for name, one in fits.items() if one.verdict != "detected")
    is_detected = fit.verdict == "detected"
    cautions = {
        _UNDETECTED: not is_detected,
        f"The detection rests on the prior on the flaws. There is none under: {doubting}.": (
            is_detected and doubting
        ),
        f"The plain best fit lies on the edge of the job's range of {', '.join(at_edge)}.": len(at_edge),
        f"The job's range cuts off the posterior of {', '.join(pressed)}.": is_detected and len(pressed),
        _UNCONVERGED: not fit.converged,
    }
    for row in rows:
        name, p_value, excess = row["name"], row["p_value"], row["noise_over_roughness"]
        poor = (
            f"The model does not describe {name}: its residuals have p = {p_value:.1g}, and it needs {excess:.2g} "
            "times the noise that the data's roughness shows. Flag any interference."
        )
        wide = (
            f"The foreground of {name} needs the widest model, as a chromatic beam does. If it is a scan, it is "
            "unlike the simulated ones: check the site, the beam's azimuth and the bins, or widen the job's errors."
        )
        cautions |= {
            poor: p_value < POOR_FIT or excess > _MOST_NOISE,
            wide: row["probability_of_widest"] > 0.5,
        }
    return [text for text, holds in cautions.items() if holds]


def result(
    fits: Mapping[str, Fit],
    parts: Mapping[str, Fit],
    names: Sequence[str],
    plain: Likelihood | None,
    rng: np.random.Generator,
) -> xr.Dataset:
    """`fits` are by prior. `parts` are of each of several measurements alone, or of subsets of the one."""
    fit = fits[DEFAULT]
    family, marginals, count = fit.family, fit.likelihood.marginals, fit.family.size
    unit, best = fit.more(SAMPLES, rng), _least_squares(fit)
    numbers, curves, flaws = zip(*(_described(fit, one, best, rng) for one in marginals), strict=True)
    experiment = plain.experiment if plain else family.experiment
    samples, best = experiment.from_unit(unit), experiment.from_unit(best)
    if plain:
        samples, best = _in_the_jobs_form(plain, samples, curves[0], rng)
    rows = [{"name": name, **own} for name, own in zip(names, numbers, strict=True)]
    places = np.arange(len(best))
    by_channel = {name: np.concatenate([own[name] for own in curves]) for name in curves[0]}
    frequency = np.concatenate([one.measurement.frequency_mhz for one in marginals])
    top, flaw = max(max(one.ln_with, one.ln_without) for one in fits.values()), np.hstack(flaws)
    priors = [
        {"prior": name, "ln_z_without": one.ln_without - top, "ln_z_with": one.ln_with - top, **_brief(one)}
        for name, one in fits.items()
    ]
    subsets, found = [{"name": name, **_brief(one)} for name, one in parts.items()], _brief(fit)
    signals = (family.curves_k(own, frequency) for own in (unit, experiment.to_unit(best[:count])))
    whitened, depths = by_channel["residual"] / by_channel["noise"], family.depth_k(unit)
    variables = {
        **found,
        **_columns(priors, "model"),
        **_columns(subsets, "subset"),
        **_columns(rows, "measurement"),
        # A limit on the depth would then be no more than the edge of the job's ranges.
        "excluded": fit.ln_bayes < -DETECTED and family.least_depth_k > 0,
        "ln_bayes_flexible": min(one.ln_bayes for one in fits.values()),
        "noise_correlation": np.mean([row["noise_correlation"] for row in rows]),
        "ripple_probability": max(
            row["probability_of_ripple"] + row["probability_of_two_ripples"] for row in rows
        ),
        "parameters": summarised(samples, best, "parameter"),
        "samples": (("sample", "parameter"), samples),
        "depths": ("sample", depths, {"units": "K"}),
        "ln_likelihood": ("sample", fit.density.likelihood.log_likelihood(family.amplitudes(unit))),
        "is_sampled": ("parameter", places < experiment.target_count),
        "is_signal": ("parameter", places < count),
        "ranges": (("parameter", "end"), experiment.bounds.T[: len(best)]),
        "signal": summarised(next(signals), next(signals), "frequency").assign_attrs(units="K"),
        "flaw": summarised(flaw, flaw.mean(axis=0), "frequency").assign_attrs(units="K"),
        **{name: ("frequency", values, {"units": "K"}) for name, values in by_channel.items()},
        "measured_by": ("frequency", np.repeat(range(len(rows)), [len(own["noise"]) for own in curves])),
        "residual_rms_mK": 1000 * np.sqrt(np.mean(by_channel["residual"] ** 2)),
        "residual_lag1_correlation": np.corrcoef(whitened[1:], whitened[:-1])[0, 1],
    }
    cautions = _cautions(fits, experiment.to_unit(best[:count]), rows)
    if len(names) > 1:
        both = agreement(fit, list(parts.values()))
        variables |= {f"agreement_{name}": value for name, value in both.items()}
        if not both["agree"]:
            cautions.append("The measurements disagree about the signal, so read each one's own fit.")
    elif odd := [
        row["name"]
        for row in subsets
        if row["depth_lo95"] > found["depth_hi95"] or row["depth_hi95"] < found["depth_lo95"]
    ]:
        cautions.append(f"The depth is not stable: it differs for the {'; '.join(odd)}.")
    axes = {
        "parameter": experiment.names[: len(best)],
        "frequency": ("frequency", frequency, {"units": "MHz"}),
    }
    return xr.Dataset(variables, axes, {"cautions": cautions})
