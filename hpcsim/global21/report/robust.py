"""The report of the robust estimator: its errors and its calibration on fresh spectra."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from hpcsim.engine.report import calibration
from hpcsim.engine.report.calibration import Check, coverage_check, rank_check
from hpcsim.engine.report.intervals import is_central, span
from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.engine.study import Results
from hpcsim.global21.inference.summary import summarised
from hpcsim.global21.report import figures
from hpcsim.global21.report.scores import ESTIMATORS, Summary
from hpcsim.global21.report.verdicts import Verdicts, verdict_checks, verdict_sections
from hpcsim.global21.sky.cases import Case
from hpcsim.global21.sky.flaws import GROUP

_SHOWN = ["posterior_mean_nrmse", "nrmse", "signal_rms_mK", "coverage68", "coverage95"]


@dataclass(frozen=True)
class Outcome:
    case: Case
    truth: np.ndarray
    summaries: dict[str, Summary]
    unconverged: float
    examples: np.ndarray

    @classmethod
    def of(cls, case: Case, truth: np.ndarray, examples: np.ndarray, results: Results) -> Outcome:
        summaries = {
            name: Summary(
                *(results.scored.read(case.instrument, prefix + field.name) for field in fields(Summary))
            )
            for name, prefix in ESTIMATORS.items()
        }
        unconverged = 1 - results.scored.read(case.instrument, "converged").mean()
        return cls(case, truth[:, : len(case.experiment.names)], summaries, unconverged, examples)

    @property
    def ranks(self) -> dict[str, np.ndarray]:
        """Of robust, for each parameter."""
        names, ranks = self.case.experiment.names, self.summaries["robust"].ranks
        return {f"{name} ({self.case.instrument})": own for name, own in zip(names, ranks.T, strict=False)}

    def scores(self) -> dict[str, dict[str, float]]:
        scores = {
            name: part.scores(self.case.experiment, self.truth) for name, part in self.summaries.items()
        }
        scores["robust"]["unconverged"] = self.unconverged
        return scores


def _case_section(outcome: Outcome) -> Section:
    experiment, instrument = outcome.case.experiment, outcome.case.instrument
    names = experiment.names[: experiment.target_count + len(experiment.foreground_ranges)]
    recovery = figures.recovery(names, {"robust": (outcome.truth, outcome.summaries["robust"].estimates)})
    examples = {
        f"Test spectrum {index}": summarised(
            experiment.signal_k(samples), experiment.signal_k(outcome.truth[index]), "frequency"
        )
        for index, samples in enumerate(outcome.examples)
    }
    return Section(
        f"Instrument: {instrument}",
        [
            Figure(f"recovery-{instrument}", "Estimates against the truth.", recovery),
            Figure(
                f"signal-{instrument}",
                "The first test signals, with their posterior bands.",
                figures.reconstructions(experiment.frequency_mhz, examples, "truth"),
            ),
        ],
    )


def _scores_section(metrics: pd.DataFrame) -> Section:
    table = metrics.set_index(["estimator", "instrument", "metric"])["value"].unstack(sort=False)
    by_parameter = metrics[(metrics.estimator == "robust") & metrics.metric.str.startswith("nrmse_")]
    by_parameter = by_parameter.assign(parameter=by_parameter.metric.str.removeprefix("nrmse_"))
    return Section(
        "Scores",
        [
            "robust is the network's mixture, refined and sampled with the likelihood; network-alone is that "
            "mixture as it stands. Both take the job's foreground and white noise as known. posterior_mean_nrmse is "
            "the relative rms error of the posterior mean, averaged over the signal's parameters whose range excludes "
            "zero. nrmse is that of <1/x> / <1/x²>, the estimate that makes it least. signal_rms_mK is the median "
            "error of the posterior-mean curve.",
            table[[*_SHOWN, "unconverged"]].reset_index(),
            "The nrmse of each parameter, for robust:",
            by_parameter.pivot_table("value", "parameter", "instrument", sort=False).reset_index(),
        ],
    )


def _checks(outcomes: list[Outcome]) -> list[Check]:
    ranks = {case: own for outcome in outcomes for case, own in outcome.ranks.items()}
    intervals = [
        coverage_check("the parameters", level, {case: is_central(own, level) for case, own in ranks.items()})
        for level in (0.68, 0.95)
    ]
    return [*intervals, rank_check("the parameters", ranks)]


def _headline(outcomes: list[Outcome], scores: list[dict[str, float]], checks: list[Check]) -> str:
    """`scores` are those of robust, for each instrument."""
    curve, parameters = (
        span([own[name] for own in scores]) for name in ("signal_rms_mK", "posterior_mean_nrmse")
    )
    held = (span([100 * own[f"coverage{level}"] for own in scores]) for level in (68, 95))
    worst = max(outcome.summaries["robust"].signal_rms_mk.max() for outcome in outcomes)
    where = (
        f"each of {len(outcomes)} instruments"
        if outcomes[1:]
        else f"the {outcomes[0].case.instrument} instrument"
    )
    return (
        f"On {len(outcomes[0].truth):,} fresh spectra of {where}, the signal's median error is {curve} mK rms, and "
        f"its worst is {span([worst])} mK. The posterior mean of its parameters has nrmse {parameters}, and their "
        f"68% and 95% intervals hold {'% and '.join(held)}% of true values. {calibration.summary(checks)}"
    )


def robust_report(
    cases: list[Case], examples: list[np.ndarray], results: Results, *, has_verdicts: bool
) -> Page:
    """`examples` are samples of each case's first test spectra."""
    truth = results.reduced.read("evaluation", "parameters")
    outcomes = [
        Outcome.of(case, truth[:, index], examples[index], results) for index, case in enumerate(cases)
    ]
    scores = {outcome.case.instrument: outcome.scores() for outcome in outcomes}
    flawed = {name: Verdicts.of(results, f"{name}-{GROUP}") for name in scores if has_verdicts}
    rows = [
        (estimator, instrument, metric, value)
        for estimator in outcomes[0].summaries
        for instrument in scores
        for metric, value in scores[instrument][estimator].items()
    ]
    rows += [("apply", name, *score) for name, own in flawed.items() for score in own.scores.items()]
    metrics = pd.DataFrame(rows, columns=["estimator", "instrument", "metric", "value"])
    first = outcomes[0]
    names = first.case.experiment.names[: first.case.experiment.target_count]
    ranks = {outcome.case.instrument: outcome.summaries["robust"].ranks for outcome in outcomes}
    errors = {outcome.case.instrument: outcome.summaries["robust"].signal_rms_mk for outcome in outcomes}
    accuracy = [
        Figure(
            "errors",
            "The error of the posterior-mean signal over all test spectra. The marker is the worst.",
            figures.signal_errors(errors),
        ),
        Figure(
            "posterior",
            f"The joint posterior of the first test spectrum ({first.case.instrument}); the truth is orange. "
            + figures.CONTOURS,
            figures.corner(names, first.examples[0, :, : len(names)], first.truth[0, : len(names)]),
        ),
    ]
    excess = Figure(
        "calibration",
        "How often a central interval holds the truth, less its level. Grey is two sigma of chance.",
        figures.calibration(names, ranks),
    )
    models = {outcome.case.instrument: results.model(outcome.case.model) for outcome in outcomes}
    loss = Figure("loss", "Validation loss, and training loss dashed.", figures.losses(models, "Loss"))
    checks = verdict_checks(flawed) + _checks(outcomes)
    return Page(
        title="The global 21-cm signal: robust estimator",
        headline=_headline(outcomes, [own["robust"] for own in scores.values()], checks),
        sections=[
            *verdict_sections(flawed),
            Section("Accuracy with the foreground and the noise known", accuracy),
            Section("Calibration", [excess, calibration.table(checks), calibration.ABOUT]),
            _scores_section(metrics[metrics.estimator != "apply"]),
            *map(_case_section, outcomes),
            Section("Training", [loss]),
        ],
        cautions=calibration.cautions(checks)
        + [
            f"The sampler did not converge on {outcome.unconverged:.2%} of the spectra of the instrument "
            f"{outcome.case.instrument}. Their intervals may be wrong, and they count in every score."
            for outcome in outcomes
            if outcome.unconverged
        ],
        metrics=metrics,
        tests={
            case.model: calibration.for_model(verdict_checks({case.instrument: flawed[case.instrument]}))
            for case in cases
            if flawed
        },
    )
