"""`hpcsim fit`, on SACC files that the sacc library writes here as BBPower's examples do, and on BK15."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import bicep_keck
import cross_skies as sky
import getdist
import numpy as np
import pytest
import sacc
import yaml
from cobaya.run import run
from scipy.linalg import block_diag
from scipy.stats import truncnorm

from hpcsim.api import UserError, fit, write_fit
from hpcsim.bmode.inference.likelihood.posterior import cell_edges
from hpcsim.bmode.inference.likelihood.samples import Samples, smooth_density
from hpcsim.bmode.io.bandpowers import encode_cross_spectra
from hpcsim.bmode.pipeline.fit.settings import fit_settings
from hpcsim.bmode.pipeline.fit.steps import find_fit, read_spectra
from hpcsim.engine.report.intervals import LIMITS

pytestmark = pytest.mark.usefixtures("one_core")
DOCS = Path(__file__).parents[2] / "docs"
BINS = 12
MEASURED = sky.draw(sky.signal(r=0.03), np.random.default_rng(4))
PAIRS = list(zip(*np.triu_indices(6), strict=True))


def build(matrices=MEASURED, pairs=PAIRS):
    """Its windows start at ell = 0."""
    data, ell = sacc.Sacc(), np.arange(301)
    for index, ghz in enumerate(sky.GHZ):
        band = {"nu": ghz + np.array([-1, 0, 1]), "bandpass": np.array([0, 1.0, 0]), "nu_unit": "GHz"}
        data.add_tracer(
            "NuMap",
            f"band{index + 1}",
            quantity="cmb_polarization",
            spin=2,
            ell=ell,
            beam=np.ones(301),
            **band,
        )
    window, rows = sacc.BandpowerWindow(ell, np.pad(sky.WINDOWS[:BINS], [(0, 0), (2, 0)]).T), []
    for i, j in pairs:
        names, centres = (f"band{i + 1}", f"band{j + 1}"), 34.5 + 10 * np.arange(BINS)
        data.add_ell_cl("cl_bb", *names, centres, matrices[:BINS, i, j], window=window)
        rows += [(number, i, j) for number in range(BINS)]
    (b, i, j), total = np.transpose(rows)[..., None], sky.signal(r=0.03) + sky.noise()
    products = total[b, i, i.T] * total[b, j, j.T] + total[b, i, j.T] * total[b, j, i.T]
    data.add_covariance((b == b.T) * products / sky.MODES[b])
    return data


def saved(data, path):
    data.save_fits(str(path))
    return path


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return saved(build(), tmp_path_factory.mktemp("spectra") / "spectra.sacc")


@pytest.fixture(scope="module")
def quick_fit(file):
    """Settings, with the test sky's own templates."""
    paths = [file.with_name(f"r{r}.dat") for r in (0, 1)]
    for r, path in enumerate(paths):
        dl = (sky.TEMPLATES.lensing + r * sky.TEMPLATES.tensors) * sky.TO_DL
        np.savetxt(path, np.transpose([sky.ELL, 0 * dl, 0 * dl, dl]))
    return {"templates": paths, "samples": 500}


def read(path, **settings):
    return read_spectra(path, fit_settings(settings))


def test_any_order_of_pairs_and_tracers_gives_the_same_spectra(file, tmp_path):
    expected = sky.spectra(MEASURED).select(range(6), range(BINS))
    turned = saved(build(pairs=[(j, i) for i, j in PAIRS[::-1]]), tmp_path / "turned.FITS")
    for found in (read(file), read(turned)):
        assert found.bandpowers == pytest.approx(expected.bandpowers)
        assert found.binned(sky.TEMPLATES.tensors) == pytest.approx(expected.binned(sky.TEMPLATES.tensors))
    assert read(turned).covariance == pytest.approx(read(file).covariance)
    few = read(file, channels=["band4", "band3"], lmin=40, lmax=70)
    assert few.bandpowers == pytest.approx(MEASURED[1:4, [2, 2, 3], [2, 3, 3]])


def test_our_own_file_is_read_back_by_us_and_as_bbpower_reads_it(tmp_path):
    ours = sky.spectra(MEASURED, few_modes=True).select([0, 2, 5], range(4))
    ours = replace(ours, windows=ours.windows * np.linspace(1, 1.1, 6)[:, None])
    (path := tmp_path / "ours.sacc").write_bytes(content := encode_cross_spectra(ours))
    assert content == encode_cross_spectra(ours)
    for name in ("bandpowers", "covariance", "noise", "fiducial", "ell"):
        assert getattr(read(path), name) == pytest.approx(getattr(ours, name))
    data = sacc.Sacc.load_fits(str(path))
    rows = data.indices("cl_bb", ("band3", "band6"))
    assert data.mean[rows] == pytest.approx(MEASURED[:4, 2, 5])
    assert pytest.approx(ours.windows[:, 4]) == data.get_bandpower_windows(rows).weight.T
    assert data.covariance.covmat[rows][:, rows] == pytest.approx(block_diag(*ours.covariance)[4::6, 4::6])
    assert data.tracers["band3"].nu @ data.tracers["band3"].bandpass == 93


@pytest.mark.slow
def test_the_command_finds_r_and_writes_every_file(hpcsim, file, quick_fit, tmp_path):
    templates = json.dumps(list(map(str, quick_fit["templates"])))
    assert "r = 0.0" in hpcsim("fit", file, "--out", tmp_path, "--set", f"templates={templates}").stdout
    found = json.loads((tmp_path / "result.json").read_text())
    assert found["detected"] and not found["cautions"] and found["likelihood"] == "Gaussian"
    assert found["r"]["lo95"] < 0.03 < found["r"]["hi95"]
    assert found["foregrounds"]["beta_dust"]["median"] == pytest.approx(1.54, abs=0.06)
    chain, estimate = getdist.loadMCSamples(str(tmp_path / "chain"), no_cache=True), found["r_unbounded"]
    assert chain.mean("r") == pytest.approx(estimate["estimate"], abs=0.15 * estimate["sigma"])
    assert chain.std("r") == pytest.approx(estimate["sigma"], rel=0.1)
    assert sacc.Sacc.load_fits(str(tmp_path / "bandpowers.sacc")).mean == pytest.approx(
        found["bandpowers"]["cl"]
    )
    with pytest.raises(UserError, match="holds an earlier result"):
        write_fit(file, tmp_path, {"lensing": 1})


def test_samples_agree_with_the_closed_form_and_with_hamimeche_lewis(file, quick_fit, tmp_path):
    closed = find_fit(file, fit_settings(quick_fit))
    beside = {"noise": sky.noise(), "fiducial": sky.signal(r=0.03)}
    beside = {name: saved(build(values), tmp_path / name) for name, values in beside.items()}
    plain, exact = fit(file, quick_fit | {"samples": 2000}), fit(file, quick_fit | beside)
    assert exact.likelihood == "Hamimeche-Lewis"
    for name, posterior in closed.posteriors._asdict().items():
        sigma = (posterior.quantiles[2] - posterior.quantiles[1]) / 2
        found = [float(plain[f"{name}_{limit}"]) for limit in LIMITS]
        assert found == pytest.approx(posterior.quantiles, abs=0.2 * sigma)
        assert float(exact[f"{name}_median"]) == pytest.approx(posterior.median, abs=0.4 * sigma)


@pytest.mark.parametrize(
    ("sigmas", "is_detected"), [(-2, False), (1, False), (2.6, False), (3.5, True), (9, True)]
)
def test_a_density_from_samples_has_the_right_limit_and_tail(sigmas, is_detected):
    law = truncnorm(-sigmas, np.inf, 0.003 * sigmas, 0.003)
    samples = Samples(law.rvs((4000, 1), np.random.default_rng(0)), np.full(4000, 1 / 4000), np.zeros(4000))
    found = smooth_density(samples, 0, cell_edges(0.5))
    assert found.quantiles[-1] == pytest.approx(law.ppf(0.95), rel=0.04) and found.is_detected == is_detected


def test_a_poor_fit_is_said_first(quick_fit, tmp_path):
    gains = np.array([1, 1, 1, 1.3, 1, 1])
    result = fit(saved(build(MEASURED * np.outer(gains, gains)), tmp_path / "gain.sacc"), quick_fit)
    assert not result.detected and "does not fit" in result.cautions[0]
    assert result.hpcsim.page.headline.startswith("The model does not fit")


@pytest.mark.slow
def test_the_part_in_the_docs_finds_its_own_sky(quick_fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (DOCS / "parts.md").read_text()
    Path("warm.py").write_text(re.search(r"# warm.py\n(.*?)```", page, re.DOTALL)[1])
    sets = dict(
        word.split("=") for word in shlex.split(re.search("hpcsim fit spectra.*", page)[0]) if "=" in word
    )
    result = fit(saved(build(sky.signal(r=0.03, epsilon=0)), tmp_path / "own.sacc"), quick_fit | sets)
    best = result.parameters.sel(statistic="best_fit", parameter=["r", "beta", "kelvin"]).values
    assert best == pytest.approx([0.03, 1.54, 19.6], rel=0.03) and result.detected


def without_a_band(data):
    del data.tracers["band2"]
    data.add_tracer("Map", "band2", quantity="cmb_polarization", spin=2, ell=[2, 3], beam=[1, 1])


def without_a_window(data):
    for point in data.data[BINS : 2 * BINS]:
        del point.tags["window"], point.tags["window_ind"]


def with_covariance(row, column, factor):
    def change(data):
        data.covariance.covmat[row, column] *= factor

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_band, "the tracer band2 has no band"),
        (without_a_window, "band1 x band2 at ell = 34.5 has no window"),
        (with_covariance(13, 13, -1), "covariance is not positive definite, from band1 x band2 at ell = 44"),
        (with_covariance(13, 13, np.nan), "covariance of band1 x band2 at ell = 44 is not a finite"),
        (with_covariance(12, 0, 0), "covariance is not symmetric"),
        (lambda data: setattr(data, "covariance", None), "has no covariance"),
        (lambda data: setattr(data.data[14], "value", np.nan), "band power of band1 x band2 at ell = 54"),
        (lambda data: data.remove_selection(tracers=("band2", "band5")), "no BB of band2 x band5"),
        (lambda data: data.remove_indices([30]), "11 bins of band1 x band3"),
        (
            lambda data: setattr(data.tracers["band3"], "nu", np.array([92e9, 93e9, 94e9])),
            "band3 lies at 9.3e",
        ),
        (lambda data: setattr(data.tracers["band3"], "bandpass", np.zeros(3)), "band of band3"),
        (lambda data: setattr(data.tracers["band3"], "map_unit", "K_RJ"), "band3 is in GHz and K_RJ"),
        (lambda data: data.data[0].tags["window"].weight.fill(0), "window of band1 x band1 in bin 1 is zero"),
    ],
)
def test_a_fault_in_a_sacc_file_is_named(damage, message, tmp_path):
    damage(data := build())
    with pytest.raises(UserError, match=message):
        fit(saved(data, tmp_path / "bad.sacc"))


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
def test_a_file_that_was_cut_short_is_named(file, share, tmp_path):
    content = file.read_bytes()
    (path := tmp_path / "short.sacc").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UserError, match=r"short.sacc is damaged"):
        fit(path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"foregrounds": "powerlaw"}, "Did you mean power-law"),
        ({"lensing": "fixed"}, "free, or a number"),
        ({"priors.epsilon": 0}, "priors.epsilon is no parameter of moments"),
        ({"priors.beta_dust": {"mean": 1.5}}, "give mean and sigma"),
        ({"priors.r": 0}, "r_max"),
        ({"channels": ["Band1"]}, "Did you mean band1"),
        ({"lmin": 500}, "lmin and lmax leave 0"),
    ],
)
def test_a_wrong_setting_is_named(file, settings, message):
    with pytest.raises(UserError, match=message):
        fit(file, settings)


@pytest.mark.parametrize(
    ("name", "kept", "message"),
    [
        ("windows/BK15_bpwf_bin2.txt", None, "bin2.txt is missing"),
        ("windows/BK15_bpwf_bin2.txt", 0.5, "bin2.txt is damaged"),
        ("bandpass_P353.txt", 0, "P353.txt is damaged"),
        ("BK15_cl_hat.dat", 0.7, "cl_hat.dat is damaged"),
        ("BK15_covmat_BB_prerelease.dat", 0.5, "prerelease.dat is damaged"),
        ("BK15_BB.dataset", 0.2, "BK15_BB.dataset has no"),
    ],
)
def test_a_fault_in_a_data_set_is_named(data, name, kept, message, tmp_path):
    folder = shutil.copytree(data / "bk15", tmp_path / "bk15", copy_function=shutil.copyfile)
    for one in (folder, folder / "windows"):
        one.chmod(0o700)
    content = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(UserError, match=message):
        fit(folder / "BK15_BB.dataset")


@pytest.mark.slow
def test_bk15_gives_the_published_limit_and_cobayas_chi_square(data, tmp_path):
    """BICEP2/Keck X has r < 0.07, A_dust = 4.6 ± 1.0 and beta_dust's prior of 1.59 ± 0.11."""
    result = fit(data / "bk15/BK15_BB.dataset", bicep_keck.settings(data / "bk15", samples=1000))
    assert 0.065 < result.r_upper95 < 0.08 and not result.detected and not result.cautions
    medians = result.parameters.sel(statistic="median", parameter=["A_dust", "beta_dust"]).values
    assert medians == pytest.approx([4.6, 1.59], rel=0.07)
    ours, theirs = bicep_keck.chi_squares(data / "bk15", tmp_path)
    assert ours == pytest.approx(theirs, abs=0.02)


@pytest.mark.slow
def test_the_cobaya_example_in_the_docs_moves(file, tmp_path, monkeypatch):
    monkeypatch.chdir(file.parent)
    example, other = map(
        yaml.safe_load, re.findall(r"```yaml\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)
    )
    steps = {"sampler": {"mcmc": {"max_samples": 3, "seed": 0, "measure_speeds": False}}}
    chain = run(example | other | steps | {"output": str(tmp_path / "chain")})[1].samples()
    assert len(chain) == 3 and {"r", "Alens", "A_dust"} <= set(chain.columns)
    assert np.array(chain["As"] * np.exp(-2 * chain["tau"])) == pytest.approx(
        2.105e-9 * np.exp(-0.1122), abs=1e-14
    )
