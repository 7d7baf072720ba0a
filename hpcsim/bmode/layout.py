"""The groups, arrays and chunks of a B-mode run's stores, and the settings that each depends on."""

from typing import Any

import numpy as np

from hpcsim.bmode.features import Features
from hpcsim.bmode.galaxy import FAMILY_VERSION
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.observatory import Observatory
from hpcsim.bmode.sets import SkySet
from hpcsim.bmode.simulation import BLOCK
from hpcsim.bmode.theory import TERMS
from hpcsim.engine.product import recorded
from hpcsim.engine.study import Group, Table, Variable

CHUNK_BYTES = 26_000_000
MODES_PER_TASK = 6_000_000  # 2,500 skies at lmax = 47
MIN_CHUNKS = 8  # so that a small job still spreads over ranks


def _table(
    axis: str, length: int, variables: dict[str, Variable], *, step: int = 1, most: int = 10**9
) -> Table:
    """Chunks of a multiple of `step` rows, within CHUNK_BYTES and `most` rows where that is possible."""
    rows = min(CHUNK_BYTES // Table(axis, length, 1, variables).row_bytes, most, length // MIN_CHUNKS)
    return Table(axis, length, max(rows // step, 1) * step, variables)


def _skies_table(observatory: Observatory, sky_set: SkySet) -> Table:
    variables = {"r": Variable({}, "float64", "1")}
    if not sky_set.crossed:
        variables["foreground_index"] = Variable({}, "int32", "1")
    if observatory.job.simulation.storage == "seeds":
        return Table("realization", sky_set.size, min(sky_set.size, 1_000_000), variables)
    pixel = {"pixel": 12 * observatory.nside**2}
    variables["cmb"] = Variable(pixel, "float32", "uK_CMB")
    variables["noise"] = Variable({"channel": len(observatory.instrument)} | pixel, "float32", "uK_CMB")
    return _table("realization", sky_set.size, variables, step=BLOCK)


def _labels(observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    return {"channel": observatory.instrument.labels} | (
        {"model": sky_set.foregrounds} if sky_set.crossed else {}
    )


def _simulation_settings(observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    job, instrument = observatory.job, observatory.instrument
    settings: dict[str, Any] = {"seed": job.seed, "cosmology": recorded(job.cosmology)}
    settings["sky"] = recorded(job.sky, without=set() if sky_set.presets else {"pysm_nside"})
    channels = zip(*(np.asarray(values).tolist() for values in vars(instrument).values()), strict=True)
    settings["instrument"] = {label: values for label, *values in channels}
    if {"random", "synthetic"} & set(sky_set.foregrounds):
        settings["galaxy_family"] = FAMILY_VERSION
    if sky_set.prior is None:
        own = {
            "realizations": job.evaluation.realizations,
            "r": sky_set.grid,
            "foregrounds": sky_set.foregrounds,
        }
        own |= {} if sky_set.crossed else {"draws": sky_set.draws, "lensing": sky_set.lensing}
        return settings | {"simulation": {"storage": job.simulation.storage}, sky_set.name: own}
    if sky_set.name == "train":
        return settings | {"simulation": recorded(job.simulation)}
    shared = recorded(job.simulation, without={"realizations", "realizations_per_galaxy", "r_prior"})
    return settings | {"simulation": shared, "evaluation": {"calibration": sky_set.size}}


def simulated_group(observatory: Observatory, sky_set: SkySet) -> Group:
    channel, lmax = {"channel": len(observatory.instrument)}, observatory.lmax
    if observatory.job.simulation.storage == "maps":
        models = {"foreground": Variable(channel | {"pixel": 12 * observatory.nside**2}, "float64", "uK_CMB")}
    else:
        models = {"foreground_alm": Variable(channel | {"mode": count_modes(lmax)}, "float64", "uK_CMB")}
    tables = [
        _table("model", sky_set.models, models),
        _skies_table(observatory, sky_set),
        Table("ell", lmax + 1, lmax + 1, {"window": Variable({}, "float64", "1")}),
        Table("power", TERMS, TERMS, {"theory": Variable({"multipole": lmax - 1}, "float64", "uK_CMB^2")}),
    ]
    labels = _labels(observatory, sky_set) | {"ell": range(lmax + 1), "multipole": range(2, lmax + 1)}
    return Group(sky_set.name, _simulation_settings(observatory, sky_set), tables, labels)


def further_ilcs(observatory: Observatory, sky_set: SkySet) -> list[str]:
    """No network learns from them, so only the test grid pays for them."""
    return sorted(set(observatory.job.ilc.methods) - {"pixel"}) if sky_set.crossed else []


def _reduced_variables(observatory: Observatory, sky_set: SkySet) -> dict[str, Variable]:
    channels, ell = len(observatory.instrument), {"ell": len(observatory.ell)}
    model = {"model": sky_set.models} if sky_set.crossed else {}
    methods = further_ilcs(observatory, sky_set)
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
    if observatory.job.has_robust:
        for name, axes in Features(observatory).axes.items():
            variables[name] = Variable(model | axes, "float32", "logarithm")
    return variables


def reduced_group(observatory: Observatory, sky_set: SkySet) -> Group:
    job, methods = observatory.job, further_ilcs(observatory, sky_set)
    settings = {"mask": recorded(job.mask)}
    settings["ilc"] = recorded(job.ilc, without=set() if "needlet" in methods else {"needlet_bias"})
    settings["ilc"]["methods"] = methods
    step = _skies_table(observatory, sky_set).chunk if job.simulation.storage == "maps" else BLOCK
    cost = count_modes(observatory.lmax) * (sky_set.models if sky_set.crossed else 1) * (1 + len(methods))
    variables = _reduced_variables(observatory, sky_set)
    table = _table("realization", sky_set.size, variables, step=step, most=MODES_PER_TASK // cost)
    return Group(
        sky_set.name, settings, [table], _labels(observatory, sky_set) | {"ell": observatory.ell.tolist()}
    )
