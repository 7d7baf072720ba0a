"""The groups, arrays and chunks of a B-mode run's stores, and the settings that each depends on."""

from typing import Any

import numpy as np

from hpcsim.bmode.galaxy import FAMILY, FAMILY_VERSION
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.inference.features import Features
from hpcsim.bmode.pipeline.settings import BModeJob
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.observe import BLOCK
from hpcsim.bmode.sky.priors import PRIORS, Prior, flat
from hpcsim.bmode.sky.sets import CALIBRATION_LIMITS, SkySet, repeats_of
from hpcsim.bmode.theory import TERMS
from hpcsim.engine.job import Default, recorded
from hpcsim.engine.study import Group, Table, Variable

CHUNK_BYTES = 26_000_000
MODES_PER_TASK = 6_000_000  # 2,500 skies at lmax = 47
_OF_TRAINING = {"realizations", "foreground", "realizations_per_galaxy", "r_prior", "noise_scatter"}
MIN_CHUNKS = 8  # so that a small job still spreads over ranks


def sky_sets(job: BModeJob) -> dict[str, SkySet]:
    simulation, evaluation, prior = job.simulation, job.evaluation, PRIORS[job.simulation.r_prior]
    per_galaxy = max(simulation.realizations_per_galaxy, repeats_of(prior, simulation.realizations))
    is_family = job.trains_on_a_family

    def like_training(name: str, size: int, prior: Prior, galaxies: int) -> SkySet:
        return SkySet(
            name=name,
            seed=job.seed,
            size=size,
            foregrounds=(simulation.foreground,),
            draws=galaxies if is_family else 1,
            prior=prior,
            lensing=job.sky.lensing,
            noise_scatter=simulation.noise_scatter,
        )

    def on_grid(
        name: str, foregrounds: list[str], draws: int = 1, lensing: float = 1, label: str = ""
    ) -> SkySet:
        return SkySet(
            name=name,
            seed=job.seed,
            size=evaluation.realizations * len(evaluation.r),
            foregrounds=tuple(foregrounds),
            draws=draws,
            crossed=name == "evaluation",
            grid=tuple(evaluation.r),
            lensing=job.sky.lensing * lensing,
            label=label,
        )

    sets = [
        like_training(
            "train", simulation.realizations, prior, max(simulation.realizations // per_galaxy, 10)
        ),
        on_grid("evaluation", evaluation.foregrounds),
    ]
    for number, case in enumerate(evaluation.stress, 1):
        sets.append(on_grid(f"stress-{number}", [case.foreground], case.draws, case.lensing, case.label))
    if count := evaluation.calibration * job.has_robust:
        sets += [
            like_training(f"calibration-{high}", count, flat(high), count) for high in CALIBRATION_LIMITS
        ]
    return {sky_set.name: sky_set for sky_set in sets}


def presets(job: BModeJob, sky_set: SkySet) -> list[str]:
    """The foregrounds that come from PySM."""
    return [name for name in sky_set.terms if name not in ("random", "synthetic", *job.parts)]


def _table(
    axis: str, length: int, variables: dict[str, Variable], *, step: int = 1, most: int = 10**9
) -> Table:
    """Chunks of a multiple of `step` rows, within CHUNK_BYTES and `most` rows where that is possible."""
    rows = min(CHUNK_BYTES // Table(axis, length, 1, variables).row_bytes, most, length // MIN_CHUNKS)
    return Table(axis, length, max(rows // step, 1) * step, variables)


def _skies_table(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> Table:
    variables = {"r": Variable({}, "float64", "1")}
    if not sky_set.crossed:
        variables["foreground_index"] = Variable({}, "int32", "1")
    if job.simulation.storage == "seeds":
        return Table("realization", sky_set.size, min(sky_set.size, 1_000_000), variables)
    pixel = {"pixel": 12 * observatory.nside**2}
    variables["cmb"] = Variable(pixel, "float32", "uK_CMB")
    variables["noise"] = Variable({"channel": len(observatory.instrument)} | pixel, "float32", "uK_CMB")
    return _table("realization", sky_set.size, variables, step=BLOCK)


def _labels(observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    return {"channel": observatory.instrument.labels} | (
        {"model": sky_set.foregrounds} if sky_set.crossed else {}
    )


def _simulation_settings(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    instrument = observatory.instrument
    settings: dict[str, Any] = {"seed": job.seed, "cosmology": recorded(job.cosmology)}
    settings["sky"] = recorded(job.sky, without=set() if presets(job, sky_set) else {"pysm_nside"})
    channels = zip(*(np.asarray(values).tolist() for values in vars(instrument).values()), strict=True)
    settings["instrument"] = {label: values for label, *values in channels}
    used = {*sky_set.terms, job.simulation.noise, *job.simulation.effects}
    parts = {name: part for name, part in job.parts.items() if name in used}
    settings["parts"] = {name: recorded(part) for name, part in parts.items()}
    if {"random", "synthetic"} & set(sky_set.terms) or any(
        str(part.code) == "galaxy" for part in parts.values()
    ):
        settings["galaxy_family"] = FAMILY_VERSION
        settings["galaxy"] = {name: Default([one.low, one.high]) for name, one in FAMILY.items()}
    if sky_set.prior is None:
        own = {
            "realizations": job.evaluation.realizations,
            "r": sky_set.grid,
            "foregrounds": sky_set.foregrounds,
        }
        own |= {} if sky_set.crossed else {"draws": sky_set.draws, "lensing": sky_set.lensing}
        return settings | {"simulation": recorded(job.simulation, without=_OF_TRAINING), sky_set.name: own}
    if sky_set.name == "train":
        return settings | {"simulation": recorded(job.simulation)}
    shared = recorded(job.simulation, without={"realizations", "realizations_per_galaxy", "r_prior"})
    return settings | {"simulation": shared, "evaluation": {"calibration": sky_set.size}}


def simulated_group(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> Group:
    channel, lmax = {"channel": len(observatory.instrument)}, observatory.lmax
    if job.simulation.storage == "maps":
        models = {"foreground": Variable(channel | {"pixel": 12 * observatory.nside**2}, "float64", "uK_CMB")}
    else:
        harmonics = Variable(channel | {"mode": count_modes(lmax)}, "float64", "uK_CMB")
        models = dict.fromkeys(["foreground_alm", *["foreground_e_alm"] * job.simulation.e_modes], harmonics)
    theory = dict.fromkeys(
        ["theory", *["theory_e"] * job.simulation.e_modes],
        Variable({"multipole": lmax - 1}, "float64", "uK_CMB^2"),
    )
    tables = [
        _table("model", sky_set.models, models),
        _skies_table(job, observatory, sky_set),
        Table("ell", lmax + 1, lmax + 1, {"window": Variable({}, "float64", "1")}),
        Table("power", TERMS, TERMS, theory),
    ]
    labels = _labels(observatory, sky_set) | {"ell": range(lmax + 1), "multipole": range(2, lmax + 1)}
    return Group(sky_set.name, _simulation_settings(job, observatory, sky_set), tables, labels)


def further_ilcs(job: BModeJob, sky_set: SkySet) -> list[str]:
    """No network learns from them, so only the test grid pays for them."""
    return sorted(set(job.ilc.methods) - {"pixel"}) if sky_set.crossed else []


def _reduced_variables(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> dict[str, Variable]:
    channels, ell = len(observatory.instrument), {"ell": len(observatory.ell)}
    model = {"model": sky_set.models} if sky_set.crossed else {}
    methods = further_ilcs(job, sky_set)
    spectra = ["cl_ilc", *(f"cl_{m}" for m in methods), *(f"noise_{m}" for m in methods if m != "needlet")]
    spectra += ["pseudo_cl_ilc"] * observatory.is_masked
    variables = {
        "covariance": Variable(
            model | {"channel": channels, "other_channel": channels}, "float64", "uK_CMB^2"
        ),
        "weights": Variable(model | {"channel": channels}, "float64", "1"),
        **{name: Variable(model | ell, "float64", "uK_CMB^2") for name in spectra},
        "cl_true": Variable(ell, "float64", "uK_CMB^2"),
        "r": Variable({}, "float64", "1"),
    }
    if sky_set.name == "train":
        variables["split"] = Variable({}, "int8", "0 training, 1 validation, 2 test")
    if job.has_robust:
        for name, axes in Features(observatory).axes.items():
            variables[name] = Variable(model | axes, "float32", "logarithm")
    return variables


def reduced_group(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> Group:
    methods = further_ilcs(job, sky_set)
    settings = {"mask": recorded(job.mask)}
    settings["ilc"] = recorded(job.ilc, without=set() if "needlet" in methods else {"needlet_bias"})
    settings["ilc"]["methods"] = methods
    step = _skies_table(job, observatory, sky_set).chunk if job.simulation.storage == "maps" else BLOCK
    cost = count_modes(observatory.lmax) * (sky_set.models if sky_set.crossed else 1) * (1 + len(methods))
    variables = _reduced_variables(job, observatory, sky_set)
    table = _table("realization", sky_set.size, variables, step=step, most=MODES_PER_TASK // cost)
    return Group(
        sky_set.name, settings, [table], _labels(observatory, sky_set) | {"ell": observatory.ell.tolist()}
    )
