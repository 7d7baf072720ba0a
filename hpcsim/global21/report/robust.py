"""The report of the robust estimator: its errors and its calibration on fresh spectra."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.engine.streams import stream
from hpcsim.engine.study import Results
from hpcsim.global21.inference.likelihood import compress
from hpcsim.global21.inference.measurement import summarised
from hpcsim.global21.inference.modes import SignalModes
from hpcsim.global21.inference.networks import MixtureNetwork
from hpcsim.global21.inference.posterior import Effort, infer_posterior
from hpcsim.global21.inference.refusal import misfits
from hpcsim.global21.report import figures
from hpcsim.global21.report.scores import Summary
from hpcsim.global21.sky.cases import Case

_BATCH = 16  # spectra whose particles fit the cache together
_EXAMPLES = 3
_SHOWN = ["nrmse", "signal_rms_mK", "coverage68", "coverage95"]


@dataclass(frozen=True)
class Outcome:
    case: Case
    truth: np.ndarray
    summaries: dict[str, Summary]
    refused: float
    unconverged: float
    examples: np.ndarray

    def scores(self) -> dict[str, dict[str, float]]:
        scores = {
            name: part.scores(self.case.experiment, self.truth) for name, part in self.summaries.items()
        }
        scores["robust"] |= {"refused": self.refused, "unconverged": self.unconverged}
        return scores


def evaluate(
    case: Case,
    modes: SignalModes,
    effort: Effort,
    seed: int,
    results: Results,
    spectra_k: np.ndarray,
    truth: np.ndarray,
) -> Outcome:
    experiment = case.experiment
    print(f"report: sampling {len(truth)} posteriors for the instrument {case.instrument}", flush=True)
    network = MixtureNetwork.of(results.model(case.model), experiment.target_count)
    robust, alone, refused, unconverged, examples = [], [], 0, 0, np.empty(0)
    for start in range(0, len(truth), _BATCH):
        rows, rng = slice(start, start + _BATCH), stream(seed, "evaluation", "posterior", start // _BATCH)
        likelihood = compress(experiment, modes, spectra_k[rows])
        mixture = network.predict(likelihood.features())
        posterior = infer_posterior(likelihood, mixture, effort=effort, rng=rng)
        samples = posterior.samples
        unconverged += int(np.sum(~posterior.converged))
        robust.append(Summary.of(experiment, samples, truth[rows]))
        alone.append(
            Summary.of(experiment, experiment.from_unit(mixture.draw(effort.particles, rng)), truth[rows])
        )
        refused += sum(map(bool, misfits(likelihood, samples)))
        examples = examples if start else samples[:_EXAMPLES]
    summaries = {"robust": Summary.joined(robust), "network-alone": Summary.joined(alone)}
    return Outcome(case, truth, summaries, refused / len(truth), unconverged / len(truth), examples)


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
            "mixture as it stands. nrmse is the relative rms error, averaged over the signal's "
            "parameters whose range excludes zero. signal_rms_mK is the median error of the posterior-mean "
            "curve. refused is the share of these spectra that apply would turn away; they count in every "
            "score.",
            table[[*_SHOWN, "refused", "unconverged"]].reset_index(),
            "The nrmse of each parameter, for robust:",
            by_parameter.pivot_table("value", "parameter", "instrument", sort=False).reset_index(),
        ],
    )


def robust_report(cases: list[Case], modes: SignalModes, effort: Effort, seed: int, results: Results) -> Page:
    spectra, truth = (results.reduced.read("evaluation", name) for name in ("spectrum", "parameters"))
    outcomes = [
        evaluate(
            case,
            modes,
            effort,
            seed,
            results,
            spectra[:, index],
            truth[:, index, : len(case.experiment.names)],
        )
        for index, case in enumerate(cases)
    ]
    scores = {outcome.case.instrument: outcome.scores() for outcome in outcomes}
    rows = [
        (estimator, instrument, metric, value)
        for estimator in outcomes[0].summaries
        for instrument in scores
        for metric, value in scores[instrument][estimator].items()
    ]
    metrics = pd.DataFrame(rows, columns=["estimator", "instrument", "metric", "value"])
    first = outcomes[0]
    names = first.case.experiment.names[: first.case.experiment.target_count]
    ranks = {outcome.case.instrument: outcome.summaries["robust"].ranks for outcome in outcomes}
    calibration = [
        Figure(
            "calibration",
            "How often a central interval holds the truth, less its level. Grey is two sigma of chance.",
            figures.calibration(names, ranks),
        ),
        Figure(
            "posterior",
            f"The joint posterior of the first test spectrum ({first.case.instrument}); the truth is orange.",
            figures.corner(names, first.examples[0, :, : len(names)], first.truth[0, : len(names)]),
        ),
    ]
    models = {outcome.case.instrument: results.model(outcome.case.model) for outcome in outcomes}
    loss = Figure("loss", "Validation loss, and training loss dashed.", figures.losses(models, "−ln density"))
    headline = "; ".join(
        "{}: nrmse {nrmse:.3f}, signal error {signal_rms_mK:.2f} mK, coverage {coverage68:.2f} (68%) and "
        "{coverage95:.2f} (95%)".format(instrument, **values["robust"])
        for instrument, values in scores.items()
    )
    return Page(
        title="The global 21-cm signal: robust estimator",
        headline=f"On {len(truth):,} fresh spectra with independent parameters. {headline}.",
        sections=[
            _scores_section(metrics),
            Section("Calibration", calibration),
            *map(_case_section, outcomes),
            Section("Training", [loss]),
        ],
        cautions=[
            f"The sampler did not converge on {outcome.unconverged:.2%} of the spectra of the instrument "
            f"{outcome.case.instrument}. Their intervals may be wrong, and they count in every score."
            for outcome in outcomes
            if outcome.unconverged
        ],
        metrics=metrics,
    )
