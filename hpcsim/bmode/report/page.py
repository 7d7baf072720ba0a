"""The report of a B-mode run, result first."""

import numpy as np
import pandas as pd

from hpcsim.bmode.harmonics import per_mode
from hpcsim.bmode.ilc import combine
from hpcsim.bmode.report import answer, figures, forecast_figures
from hpcsim.bmode.report.assessment import Assessment, Case
from hpcsim.engine.report import calibration
from hpcsim.engine.report.calibration import Check
from hpcsim.engine.report.page import Figure, Page, Section

_SCORES = (
    "bias_cv is the mean over multipoles of the absolute bias, in units of cosmic variance. rms_cv is the median "
    "rms error in the same units: the true theory curve, which measures nothing, scores 1. coverage68 is the "
    "share of true values inside the 68% intervals. metrics.csv holds every score."
)
_COVARIANCE = (
    "hpcsim apply gives no number for a sky that parametric fits poorly. scatter_ratio is the cross-spectra's scatter "
    "between realizations over their analytic error, and chi_square_ratio the fit's chi-square for each degree of "
    "freedom."
)


def _ends(assessment: Assessment) -> dict[float, list[Case]]:
    """The grid's cases at its lowest r and at its highest."""
    grid = assessment.sets["evaluation"].grid
    return {r: assessment.grid(r) for r in (min(grid), max(grid))}


def _table(cases: list[Case], columns: dict[str, tuple[str, str]]) -> pd.DataFrame:
    """A row for each case. `columns` gives each heading's estimator and metric."""
    rows = [
        {"foreground": case.foreground, "r": case.r}
        | {
            heading: case.scores.get(name, {}).get(metric, np.nan)
            for heading, (name, metric) in columns.items()
        }
        for case in cases
    ]
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def _forecast(assessment: Assessment, estimator: str) -> Section:
    tables: dict[str, tuple[str, ...]] = {
        "With no tensor modes:": (
            "r_upper95",
            "r_upper95_error",
            "r_upper95_fixed_lensing",
            "r_upper95_fixed_lensing_error",
            "r_unbounded_sigma",
            "r_bias_sigma",
            "r_false_detection",
            "refused",
        ),
        "With tensor modes:": (
            "r_median",
            "r_sigma",
            "r_sigma_fixed_lensing",
            "r_bias_sigma",
            "r_coverage95",
            "refused",
        ),
        "The spectrum and lensing:": (
            "bias_sigma",
            "coverage68",
            "lensing_median",
            "lensing_coverage95",
            "poor_fit",
        ),
    }
    cases = assessment.cases
    parts: list[str | pd.DataFrame | Figure] = [
        "The posterior of r has a flat prior, with lensing fitted beside it. Limits, medians and widths are medians "
        f"over {len(cases[0].fits[estimator]('r'))} realizations, and a limit's error is from their number. "
        "A detection is a density at r = 0 below exp(-4.5) "
        "of the peak, in a sky that the model fits. bias_sigma is the band powers' mean error over their stated error, "
        "and r_bias_sigma that of r with no prior. poor_fit is the share of skies that the model does not fit, and "
        "refused the share that hpcsim apply would turn down; they count in the scores all the same."
    ]
    if estimator == "parametric":
        tables["Its analytic covariance:"] = (
            "r_unbounded_sigma",
            "r_unbounded_scatter",
            "scatter_ratio",
            "chi_square_ratio",
        )
        parts.append(_COVARIANCE)
    chosen = (
        [case for case in cases if case.r == 0],
        [case for case in cases if case.r > 0],
        cases,
        assessment.grid(),
    )
    for (title, metrics), rows in zip(tables.items(), chosen, strict=False):
        parts += [title, _table(rows, {metric: (estimator, metric) for metric in metrics})] if rows else []
    return Section(f"Forecast of {estimator}", parts)


def _r_and_lensing(assessment: Assessment) -> Section:
    grid = {r: assessment.grid(r) for r in assessment.sets["evaluation"].grid}
    parts = [
        Figure(
            "recovery",
            "Recovered r against true r, which is dashed: the posterior's median with its 68% (thick) and 95% "
            "intervals, each a median over the realizations.",
            forecast_figures.recovered_r(grid),
        ),
        Figure(
            "fit-bias",
            "The mean error of r with no prior, over its error at the true r, and that of the lensing amplitude. "
            "Bars are the scatter between realizations. A stress test with a bump has no true values, and is left out.",
            forecast_figures.bias_of_fits([case for case in assessment.cases if case.lensing is not None]),
        ),
        Figure(
            "r-lensing",
            "r against the lensing amplitude, with a point for each realization. The lines cross at the truth.",
            forecast_figures.r_against_lensing(_ends(assessment)),
        ),
    ]
    if recovered := assessment.recovered:
        caption = (
            "Recovered r against true r in fresh skies of the training family, with 68% intervals. The posterior "
            "keeps the job's prior, so it lies high where the true r fills only that prior's low end."
        )
        parts.append(Figure("recovery-family", caption, forecast_figures.recovered_r_of_each_sky(recovered)))
    return Section("r and lensing", parts)


def _bias(assessment: Assessment) -> Section:
    networks, train, grid = list(reversed(assessment.networks)), assessment.sets["train"], _ends(assessment)
    assert train.prior
    trained_on = "random Galaxies" if train.foregrounds[0] == "random" else train.foregrounds[0]
    parts: list[str | Figure] = [
        Figure(
            "bias",
            "The mean error of C_ell. Grey is one sigma of cosmic variance, beyond which a wide scale turns "
            f"logarithmic. ilc is the paper's, with its noise, and {assessment.baseline} the best baseline.",
            forecast_figures.bias_by_multipole(assessment.ell, grid, ["ilc", assessment.baseline, *networks]),
        )
    ]
    if "robust" in networks:
        caption = (
            "The mean band powers of robust, with the error of one sky. Below, their bias over that error."
        )
        bands = forecast_figures.band_powers(assessment.observatory.scales, grid)
        parts.append(Figure("bandpowers", caption + figures.SIGNED_LOG, bands))
    parts.append(
        f"The training set has {train.size:,} realizations of {trained_on}."
        + " The spectrum of robust has no prior on the CMB." * ("robust" in networks)
        + f" That of paper takes lensing as known, and has a prior on r: {train.prior.description}."
        * ("paper" in networks)
        + " A debiased ILC has its noise subtracted, and keeps what it leaves of the foregrounds."
        + " The run has no needlet ILC, which is often a stronger baseline: ilc.methods adds it."
        * ("ilc-needlet" not in assessment.cases[0].scores)
    )
    return Section("Bias", parts)


def _calibration(assessment: Assessment, checks: list[Check]) -> Section:
    parts: list[str | pd.DataFrame | Figure] = []
    if networks := list(reversed(assessment.networks)):
        caption = "How often the 68% interval holds the realization's true C_ell, over all values of r."
        parts.append(
            Figure(
                "coverage", caption, forecast_figures.coverage(assessment.ell, assessment.grid(), networks)
            )
        )
    if assessment.ranks:
        caption = (
            "Fresh skies of the training family. A calibrated posterior stays within the band (two sigma)."
        )
        ranks = forecast_figures.rank_histograms(assessment.ranks, assessment.rank_p_values)
        parts.append(Figure("ranks", caption, ranks))
    return Section("Calibration", [*parts, calibration.table(checks), calibration.ABOUT])


def _side_by_side(assessment: Assessment) -> Section:
    parts: list[str | pd.DataFrame | Figure] = [_SCORES]
    for metric in ("bias_cv", "rms_cv", "coverage68", "r_upper95", "r_bias_sigma"):
        columns = {name: (name, metric) for name in reversed(assessment.cases[0].scores)}
        parts += (
            [f"{metric}:", table] if len((table := _table(assessment.cases, columns)).columns) > 2 else []
        )
    if reason := assessment.why_not_parametric:
        parts.append(f"The estimator parametric gives no number here, since {reason}.")
    return Section("The estimators side by side", parts)


def _single_skies(assessment: Assessment) -> Figure:
    best = assessment.networks[0]
    worst = max(assessment.grid(), key=lambda case: case.scores[best]["rms_cv"]).foreground
    cases = [case for case in assessment.grid() if case.foreground == worst]
    shown = [(case, sky) for sky in range(6) for case in cases if sky < len(case.truth)][:6]
    caption = f"The first test skies of {worst}, where the grid has its largest error of {best}, with 68% intervals."
    return Figure(
        "single-skies", caption + figures.SIGNED_LOG, figures.single_skies(assessment.ell, shown, best)
    )


def _spectra(assessment: Assessment) -> list[Section]:
    ell, best = assessment.ell, assessment.networks[0]
    means, matrices = [_single_skies(assessment)], []
    for r in assessment.sets["evaluation"].grid:
        cases = assessment.grid(r)
        caption = f"Mean spectra at r = {r:g}. Below, the error's mean and its scatter over realizations."
        means.append(
            Figure(f"spectra-r{r:g}", caption + figures.SIGNED_LOG, figures.mean_spectra(ell, cases, best))
        )
        caption = f"Correlation between multipoles at r = {r:g}. The diagonal is left out."
        matrices.append(Figure(f"correlations-r{r:g}", caption, figures.correlations(ell, cases, best)))
    return [Section("Spectra", means), Section("Correlations", matrices)]


def _maps(assessment: Assessment) -> Section:
    channels, cmb = assessment.sky(0, 0)
    observatory, grid = assessment.observatory, assessment.sets["evaluation"]
    cleaned = combine(assessment.results.reduced.read("evaluation", "weights", range(1))[0, 0], channels)
    ghz = observatory.instrument.frequency_ghz
    shown = {
        f"{ghz[c]:g} GHz, before the ILC": channels[c] for c in (0, np.argmin(observatory.noise[:, 0]), -1)
    }
    count = len(shown)
    shown |= {"true CMB": cmb, "after the ILC": cleaned, "ILC minus CMB": cleaned - cmb}
    if (own := assessment.robust_map) is not None:
        shown |= {"ILC minus robust": cleaned - own, "after robust": own, "robust minus CMB": own - cmb}
    window = assessment.results.sims.read(grid.name, "window")[observatory.ell]
    window *= observatory.ell >= observatory.scales.lmin
    maps = observatory.sphere.synthesize(np.array(list(shown.values())) * per_mode(window))
    maps[:, observatory.mask_weights == 0] = np.nan
    caption = f"B maps in Galactic coordinates, of one realization of {grid.foregrounds[0]} at r = {grid.grid[0]:g}."
    figure = figures.sky_maps(dict(zip(shown, maps, strict=True)), own_scale=count)
    return Section("Sky maps", [Figure("maps", caption, figure)])


def _training(assessment: Assessment) -> Section:
    grid = assessment.sets["evaluation"]
    theory = figures.theory_spectra(assessment.observatory.ell, assessment.theory, grid.grid, grid.lensing)
    losses = figures.losses({name: assessment.results.model(name) for name in assessment.networks})
    return Section(
        "Training",
        [
            Figure("theory", "Theory spectra from CAMB, lensing included.", theory),
            Figure(
                "losses", "The loss by epoch. The weights with the lowest validation loss are kept.", losses
            ),
        ],
    )


def report(assessment: Assessment, assumptions: list[str]) -> Page:
    names, has_network = dict.fromkeys([*assessment.fitters, *assessment.networks]), bool(assessment.networks)
    by_name = {name: answer.checks(assessment, name) for name in names}
    checks = [check for own in by_name.values() for check in own]
    sections = [
        *([_r_and_lensing(assessment)] if assessment.fitters else []),
        *([_bias(assessment)] if has_network else []),
        _calibration(assessment, checks),
        *(_forecast(assessment, name) for name in assessment.fitters),
        _side_by_side(assessment),
        *(_spectra(assessment) if has_network else []),
        _maps(assessment),
        *([_training(assessment)] if has_network else []),
    ]
    return Page(
        title="The CMB B-mode spectrum",
        headline=answer.headline(assessment, next(iter(by_name.values()), [])),
        sections=sections,
        assumptions=assumptions,
        cautions=calibration.cautions(checks),
        metrics=assessment.metrics,
        tests={name: calibration.for_model(own) for name, own in by_name.items()},
    )
