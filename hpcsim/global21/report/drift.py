"""The report of a job of drift scans."""

import numpy as np
import pandas as pd

from hpcsim.engine.report import calibration
from hpcsim.engine.report.intervals import by_limit, is_covered
from hpcsim.engine.report.page import Figure, Page, Section
from hpcsim.engine.study import Results
from hpcsim.global21.report import figures
from hpcsim.global21.report.verdicts import Verdicts, verdict_checks, verdict_sections
from hpcsim.global21.sky.flaws import GROUP


def drift_report(
    results: Results,
    model: str,
    frequency_mhz: np.ndarray,
    depth_k: float,
    instrument: str,
    assumptions: list[str],
    *,
    has_verdicts: bool,
) -> Page:
    """The scored cases are scans with no signal, and the same with one of this depth."""
    detected, ln_bayes, means, depths = (
        results.scored.read("evaluation", name) for name in ("detected", "ln_bayes", "depth_mean", "depth")
    )
    without, limits = (by_limit(depths[:, case]) for case in (0, 1))
    held = {n: is_covered((limits[f"lo{n}"], limits[f"hi{n}"]), depth_k) for n in (68, 95)}
    flawed = {instrument: Verdicts.of(results, GROUP)} if has_verdicts else {}
    checks = [calibration.coverage_check("the depth", n / 100, {instrument: own}) for n, own in held.items()]
    checks += verdict_checks(flawed)
    scores = {
        "depth_rms_mK": 1000 * np.sqrt(np.mean((means[:, 1] - depth_k) ** 2)),
        "depth_bias_mK": 1000 * np.mean(means[:, 1] - depth_k),
        **{f"coverage{n}": own.mean() for n, own in held.items()},
        "detection": detected[:, 1].mean(),
        "false_detection": detected[:, 0].mean(),
        "upper95_mK": 1000 * np.median(without["upper95"]),
        **(flawed[instrument].scores if flawed else {}),
    }
    metrics = pd.DataFrame(
        [(model, instrument, *score) for score in scores.items()],
        columns=["estimator", "instrument", "metric", "value"],
    )
    scan, trained = results.reduced.read("evaluation", "scan", range(1))[0, 0], results.model(model)
    logs = np.log(frequency_mhz)
    smooth = np.exp(
        np.polynomial.polynomial.polyval(logs, np.polynomial.polynomial.polyfit(logs, np.log(scan.T), 4))
    )
    about = (
        f"Of {len(means)} scans with a fresh sky, beam error, ionosphere and noise each. The depth is the "
        "posterior mean. "
        "upper95_mK is the median limit when there is no signal."
    )
    parts = [
        Figure(
            "depths",
            "The depth found, and the evidence for a signal.",
            figures.depths_and_evidence(1000 * means, ln_bayes, 1000 * depth_k),
        ),
        Figure(
            "scan",
            "What a five-term log-polynomial leaves of each bin of a test scan with no signal.",
            figures.curves(frequency_mhz, {"": scan - smooth}, "Residual [K]"),
        ),
        Figure(
            "loss",
            "Validation loss, and training loss dashed.",
            figures.losses({model: trained}, "−ln density for each mode"),
        ),
    ]
    return Page(
        title="The global 21-cm signal: drift scans",
        headline=f"A trough of {1000 * depth_k:.0f} mK is measured to {scores['depth_rms_mK']:.0f} mK rms, and "
        f"is detected in {scores['detection']:.0%} of {len(means)} scans. With no signal, "
        f"{scores['false_detection']:.1%} give a detection, and the median 95% limit on the depth is "
        f"{scores['upper95_mK']:.0f} mK. {calibration.summary(checks)}",
        sections=[
            Section("Scores", [parts[0], about, pd.DataFrame([scores])]),
            *verdict_sections(flawed),
            Section("Calibration", [calibration.table(checks), calibration.ABOUT]),
            Section(
                "The foreground",
                [f"It has {len(trained.state['modes'])} modes that the noise does not hide.", *parts[1:]],
            ),
        ],
        assumptions=assumptions,
        cautions=calibration.cautions(checks),
        metrics=metrics,
        tests={model: calibration.for_model(checks)},
    )
