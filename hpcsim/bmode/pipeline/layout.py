"""The groups, arrays and chunks of a B-mode run's stores, and the settings that each depends on."""

from typing import Any

from hpcsim.bmode.galaxy import FAMILY, FAMILY_VERSION
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.instrument.tables import FIELDS
from hpcsim.bmode.pipeline.settings import LEAST_REALIZATIONS, BModeJob
from hpcsim.bmode.pipeline.surveys import BANDS_RECORD, hits_settings
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.sky.observe import BLOCK
from hpcsim.bmode.sky.priors import PRIORS, Prior, flat
from hpcsim.bmode.sky.sets import CALIBRATION_LIMITS, SkySet, repeats_of
from hpcsim.bmode.sky.survey.footprint import FOOTPRINT_VERSION
from hpcsim.bmode.theory import TERMS
from hpcsim.engine.job import Default, recorded
from hpcsim.engine.report.intervals import LIMITS
from hpcsim.engine.study import Group, Table, Variable

CHUNK_BYTES = 26_000_000
MODES_PER_TASK = 6_000_000  # 2,500 skies at lmax = 47
_OF_TRAINING = {"realizations", "foreground", "realizations_per_galaxy", "r_prior", "noise_scatter"}
MIN_CHUNKS = 8  # so that a small job still spreads over ranks


def sky_sets(job: BModeJob) -> dict[str, SkySet]:
    simulation, evaluation, prior = job.simulation, job.evaluation, PRIORS[job.simulation.r_prior]
    per_galaxy = max(simulation.realizations_per_galaxy, repeats_of(prior, simulation.realizations))
    is_family, as_maps = job.trains_on_a_family, simulation.storage == "maps" and not job.is_cut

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
            as_maps=as_maps,
        )

    def on_grid(name: str, foregrounds: list[str], grid: list[float], **own: Any) -> SkySet:
        usual: dict[str, Any] = {"lensing": job.sky.lensing, "as_maps": as_maps and own.get("flaws") is None}
        size = evaluation.realizations * len(grid)
        return SkySet(
            name=name,
            seed=job.seed,
            size=size,
            foregrounds=tuple(foregrounds),
            grid=tuple(grid),
            **usual | own,
        )

    size = simulation.realizations if job.networks else LEAST_REALIZATIONS
    galaxies = max(size // per_galaxy, 10)
    sets = [
        like_training("train", size, prior, galaxies),
        on_grid("evaluation", evaluation.foregrounds, evaluation.r, crossed=True),
    ]
    for number, case in enumerate(evaluation.stress, 1):
        sets.append(
            on_grid(
                f"stress-{number}",
                [case.foreground],
                case.r or evaluation.r,
                draws=case.draws,
                lensing=job.sky.lensing * case.lensing,
                label=case.label,
                flaws=case.flaws,
                has_cmb=case.cmb,
                bump=case.bump and (case.bump.first, case.bump.last, case.bump.factor),
            )
        )
    if count := evaluation.calibration * job.has_robust:
        sets += [
            like_training(f"calibration-{high}", count, flat(high), count) for high in CALIBRATION_LIMITS
        ]
    return {sky_set.name: sky_set for sky_set in sets}


def presets(job: BModeJob, sky_set: SkySet) -> list[str]:
    """The foregrounds that come from PySM."""
    return [name for name in sky_set.terms if name not in ("random", "synthetic", *job.parts)]


def chunked(
    axis: str, length: int, variables: dict[str, Variable], *, step: int = 1, most: int = 10**9
) -> Table:
    """Chunks of a multiple of `step` rows, within CHUNK_BYTES and `most` rows where that is possible."""
    rows = min(CHUNK_BYTES // Table(axis, length, 1, variables).row_bytes, most, length // MIN_CHUNKS)
    return Table(axis, length, max(rows // step, 1) * step, variables)


def fit_shapes(band: dict[str, int]) -> dict[str, tuple[dict[str, int], str]]:
    """The axes and the unit of what every estimator of r stores for a test sky."""
    shapes = dict.fromkeys(["bandpowers", "bandpower_sigma"], (band, "uK_CMB^2"))
    shapes |= dict.fromkeys(["r", "r_fixed_lensing", "lensing"], ({"quantile": len(LIMITS)}, "1"))
    shapes["r_unbounded"] = ({"moment": 2}, "1")
    return shapes | dict.fromkeys(["detected", "refused", "p_value", "r_sigma_at_truth"], ({}, "1"))


def _skies_table(observatory: Observatory, sky_set: SkySet) -> Table:
    variables = {"r": Variable({}, "float64", "1")}
    if not sky_set.crossed:
        variables["foreground_index"] = Variable({}, "int32", "1")
    if not sky_set.as_maps:
        return Table("realization", sky_set.size, min(sky_set.size, 1_000_000), variables)
    pixel = {"pixel": 12 * observatory.nside**2}
    variables["cmb"] = Variable(pixel, "float32", "uK_CMB")
    variables["noise"] = Variable({"channel": len(observatory.instrument)} | pixel, "float32", "uK_CMB")
    return chunked("realization", sky_set.size, variables, step=BLOCK)


def labels_of(observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    return {"channel": observatory.instrument.labels} | (
        {"model": sky_set.foregrounds} if sky_set.crossed else {}
    )


def _simulation_settings(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> dict[str, Any]:
    settings: dict[str, Any] = {"seed": job.seed, "cosmology": recorded(job.cosmology)}
    settings["sky"] = recorded(job.sky, without={"lmin"} if presets(job, sky_set) else {"lmin", "pysm_nside"})
    settings["instrument"] = observatory.instrument.rows()
    if observatory.instrument.curves:  # by their files, since another machine may round a curve differently
        files = [job.experiment, job.instrument.file, *job.instrument.copies.values()]
        settings["bands and beams"] = [file.checksum for file in files if file]
    if interpolated := observatory.instrument.interpolated:
        settings[BANDS_RECORD] = interpolated
    settings |= {"reach": observatory.reach} if job.is_cut else {}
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
        if not sky_set.crossed:
            case = next(case for case in job.evaluation.stress if case.label == sky_set.label)
            own |= recorded(case, without={"foreground", "r"}) | {
                "draws": sky_set.draws,
                "lensing": sky_set.lensing,
            }
        return settings | {"simulation": recorded(job.simulation, without=_OF_TRAINING), sky_set.name: own}
    if sky_set.name == "train":
        return settings | {"simulation": recorded(job.simulation) | {"realizations": sky_set.size}}
    shared = recorded(job.simulation, without={"realizations", "realizations_per_galaxy", "r_prior"})
    return settings | {"simulation": shared, "evaluation": {"calibration": sky_set.size}}


def simulated_group(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> Group:
    channel, lmax = {"channel": len(observatory.instrument)}, observatory.reach
    models = {}
    if sky_set.as_maps:
        models["foreground"] = Variable(channel | {"pixel": 12 * observatory.nside**2}, "float64", "uK_CMB")
    if job.has_e or not sky_set.as_maps:
        harmonics = Variable(channel | {"mode": count_modes(lmax)}, "float64", "uK_CMB")
        models |= dict.fromkeys(["foreground_alm", *["foreground_e_alm"] * job.has_e], harmonics)
    spectra = Variable({"multipole": lmax - 1}, "float64", "uK_CMB^2")
    theory = dict.fromkeys(["theory", *["theory_e"] * job.has_e], spectra)
    by_ell = dict.fromkeys(["window", *["tau_slope"] * job.uses_robust], Variable({}, "float64", "1"))
    tables = [
        chunked("model", sky_set.models, models),
        _skies_table(observatory, sky_set),
        Table("ell", lmax + 1, lmax + 1, by_ell),
        Table("power", TERMS, TERMS, theory),
    ]
    labels = labels_of(observatory, sky_set) | {"ell": range(lmax + 1), "multipole": range(2, lmax + 1)}
    return Group(sky_set.name, _simulation_settings(job, observatory, sky_set), tables, labels)


def further_ilcs(job: BModeJob, sky_set: SkySet) -> list[str]:
    """No network learns from them, so only the test grid pays for them."""
    return sorted(set(job.ilc.methods) - {"pixel"}) if sky_set.crossed else []


def _reduced_variables(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> dict[str, Variable]:
    channels, ell = len(observatory.instrument), {"ell": len(observatory.ell)}
    model = {"model": sky_set.models} if sky_set.crossed else {}
    methods = further_ilcs(job, sky_set)
    spectra = ["cl_ilc", *(f"cl_{m}" for m in methods), *(f"noise_{m}" for m in methods if m != "needlet")]
    spectra += ["pseudo_cl_ilc"] * (job.is_cut or job.has_first_mask)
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
    return variables


def coverage_settings(job: BModeJob) -> dict[str, Any]:
    """What the pure harmonics depend on."""
    cut = (
        {"footprint": FOOTPRINT_VERSION, "field": FIELDS.get(job.instrument.name or "")} if job.is_cut else {}
    )
    lmin = {"sky.lmin": job.sky.lmin} if job.sky.lmin else {}
    noise = {"noise": recorded(job.noise, without={"splits"})} | hits_settings(job)
    from_file = {"experiment": job.experiment.checksum} if job.experiment else {}
    return {"mask": recorded(job.mask)} | noise | cut | lmin | from_file


def reduced_group(job: BModeJob, observatory: Observatory, sky_set: SkySet) -> Group:
    methods = further_ilcs(job, sky_set)
    settings = coverage_settings(job)
    settings["ilc"] = recorded(job.ilc, without=set() if "needlet" in methods else {"needlet_bias"})
    settings["ilc"]["methods"] = methods
    step = _skies_table(observatory, sky_set).chunk if sky_set.as_maps else BLOCK
    cost = (
        count_modes(observatory.reach)
        * (1 + 4 * job.is_cut)
        * (sky_set.models if sky_set.crossed else 1)
        * (1 + len(methods))
    )
    variables = _reduced_variables(job, observatory, sky_set)
    table = chunked("realization", sky_set.size, variables, step=step, most=MODES_PER_TASK // cost)
    return Group(
        sky_set.name, settings, [table], labels_of(observatory, sky_set) | {"ell": observatory.ell.tolist()}
    )
