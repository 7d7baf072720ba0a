"""The study through the real commands, on small jobs."""

import json
import shutil

import getdist
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from drawings import assert_nothing_is_cut_off, sentences
from edges_mocks import FOREGROUND, MHZ, TROUGH, TRUTH, noise
from scipy import stats

from hpcsim.api import load_job, open_model, open_run, run_stages
from hpcsim.engine.errors import UserError
from hpcsim.engine.job import check, read_job
from hpcsim.global21.inference.fit import VERDICTS
from hpcsim.global21.pipeline.settings import Global21Job
from hpcsim.global21.pipeline.study import Global21Study
from hpcsim.global21.signal import TANH_FIDUCIAL, flattened_gaussian, tanh_signal
from hpcsim.studies import existing_run

SMALL = ["simulation.realizations=1000", "training.max_epochs=3", "evaluation={realizations=32, verdicts=2}"]
UNTESTED = "This model has not passed its own tests. "  # since SMALL has too few
# Unweighted least squares on the released spectrum, as in Hills et al. (2018): value and error.
EDGES_FIT = {"A": (0.553, 0.029), "nu0": (78.316, 0.10), "w": (18.744, 0.21), "tau": (6.78, 0.92)}


def run(hpcsim, job, folder, *settings):
    hpcsim(
        "run", job, "--out", folder, "--ranks", 1, *(word for item in settings for word in ("--set", item))
    )
    return folder


def metrics(folder):
    table = pd.read_csv(folder / "report/metrics.csv")
    assert list(table.columns) == ["estimator", "instrument", "metric", "value"]
    return table.set_index(["estimator", "instrument", "metric"])["value"].sort_index()


def applied(folder, path, **options):
    return open_run(folder).apply_files([path], **options).hpcsim.page.result


@pytest.fixture(scope="module")
def edges_file(data):
    return data / "edges/figure1_plotdata.csv"


@pytest.fixture(scope="module")
def edges_run(hpcsim, tmp_path_factory):
    return run(hpcsim, "global21-edges", tmp_path_factory.mktemp("edges") / "run", *SMALL)


def test_edges_fit(hpcsim, edges_run, edges_file, tmp_path):
    hpcsim("apply", edges_run, edges_file, "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["residual_rms_mK"] == pytest.approx(24.1, abs=0.05)
    assert result["channels_used"] == 123
    assert result["residual_lag1_correlation"] == pytest.approx(0.42, abs=0.01)
    for name, (value, error) in EDGES_FIT.items():
        found = result["parameters"][name]
        assert found["best_fit"] == pytest.approx(value, abs=error / 5)
        assert (found["hi95"] - found["lo95"]) / 4 > error  # which takes the noise as white, and no ripple
    assert result["verdict"] in VERDICTS and result["upper95"] > result["depth"]["median"]
    assert result["noise_correlation"] > 0.2 and len(result["measurements"]) == 1
    by_prior = {row["prior"]: row["ln_bayes"] for row in result["models"]}
    assert by_prior["default"] == result["ln_bayes"] < by_prior["no flaws"]
    assert result["ln_bayes_flexible"] == min(by_prior.values())
    samples, root = pd.read_csv(tmp_path / "samples.csv"), str(tmp_path / "chain")
    assert getdist.loadMCSamples(root, no_cache=True).mean("nu0") == pytest.approx(samples.nu0.mean())


def test_the_daily_spectra_are_stacked_and_a_sub_band_is_taken(edges_run, data):
    found = applied(edges_run, data / "edges/spesum2_H2Case.txt", band=(60, 99))
    assert found["channels_used"] == 100 and len(found["spectrum_shares"]) == 138
    assert len(found["stability"]) == 9 and found["residual_rms_mK"] < 40


@pytest.mark.parametrize("model", ["gaussian", "free-form", "table"])
def test_other_signals_find_a_trough_that_they_never_saw(tmp_path, model):
    redshift = np.linspace(12, 30, 200)
    curves = {
        f"at {centre}": -300 * np.exp(-((1420.4057 / (1 + redshift) - centre) ** 2) / 32)
        for centre in range(65, 86)
    }
    pd.DataFrame({"z": redshift} | curves).to_csv(tmp_path / "curves.csv", index=False)
    own = {"table": {"file": tmp_path / "curves.csv", "unit": "mK"}, "free-form": {"knots": 9}}.get(model, {})
    changes = {
        "signal": {"model": model} | own,
        "simulation.realizations": 100,
        "training.max_epochs": 1,
        "evaluation.realizations": 1,
    }
    run_stages(
        load_job("global21-edges", changes), tmp_path / "run", ["simulate", "reduce", "train"], ranks=1
    )
    (tmp_path / "curves.csv").unlink()
    spectrum = FOREGROUND - 0.45 * np.exp(-((MHZ - 75) ** 2) / 32) + noise(np.random.default_rng(0), 10)
    found = open_model(tmp_path / "run/models/robust-perfect.safetensors").apply(MHZ, spectrum)
    assert found.ln_bayes > (2 if model == "free-form" else 5) and found.depth_lo95 < 0.45 < found.depth_hi95
    if model == "table":
        assert found.parameters.sel(statistic="median").values[:2] == pytest.approx([11, 1.5], abs=0.2)


def test_other_form_and_unused_channels_change_nothing(edges_run, edges_file, tmp_path):
    frequency, weight, sky = np.loadtxt(edges_file, delimiter=",", skiprows=1, usecols=(0, 1, 2)).T
    plain = pd.DataFrame({"freq [MHz]": frequency, "T [K]": sky})[weight > 0].drop([40, 41])
    plain.to_csv(tmp_path / "plain.csv", index=False)
    weight[40], sky[40], sky[41] = 0, 1e6, np.nan
    other = pd.DataFrame({"nu (Hz)": 1e6 * frequency, "Tsky (mK)": 1000 * sky, "weights": 7 * weight})
    other[::-1].to_csv(tmp_path / "other.csv", sep=";", decimal=",", index=False, lineterminator="\r\n")
    first, second = (applied(edges_run, tmp_path / name) for name in ("plain.csv", "other.csv"))
    assert first["channels_used"] == second["channels_used"] == 121
    for name, (_, error) in EDGES_FIT.items():
        # The sampler amplifies rounding into other draws.
        own, other = (result["parameters"][name] for result in (first, second))
        assert own["best_fit"] == pytest.approx(other["best_fit"], abs=0.01 * error)
        assert own["median"] == pytest.approx(other["median"], abs=0.2 * (own["hi68"] - own["lo68"]) / 2)


def test_the_seed_decides_the_first_weights(tmp_path):
    sets = ["simulation.realizations=40", "channels.count=64", "evaluation.realizations=1"]
    sets, weights = [*sets, "training={max_epochs=1, learning_rate=1e-9}"], []
    for seed in (1, 2):
        job, folder = load_job("global21-quick", [*sets, f"seed={seed}"]), tmp_path / str(seed)
        run_stages(job, folder, ["simulate", "reduce", "train"], ranks=1)
        weights.append(existing_run(folder).model("robust-perfect").state["first.weight"].ravel())
    assert abs(np.corrcoef(weights)[0, 1]) < 0.1


def test_the_network_alone_learns_the_signal(hpcsim, tmp_path):
    sets = ["channels.count=128", "evaluation={realizations=96, starts=4, particles=64, moves=1, verdicts=0}"]
    scores = metrics(run(hpcsim, "global21-quick", tmp_path / "run", *sets))["network-alone", "perfect"]
    # For a range of 0.5 to 1.5, the best blind guess has a relative error of sqrt(1 - 0.75 ln(3)²) = 0.31.
    assert scores["nrmse"] < 0.23 and scores["coverage95"] > 0.9


def test_arrays_give_what_a_file_does_and_the_result_draws_itself(edges_run, edges_file, tmp_path):
    mhz, weights, sky = np.loadtxt(edges_file, delimiter=",", skiprows=1, usecols=(0, 1, 2)).T
    run = open_run(edges_run)
    found, from_file = run.apply(mhz[::-1], sky[::-1], weights[::-1]), run.apply_files([edges_file])
    xr.testing.assert_equal(*(one.drop_vars("measurement_name") for one in (found, from_file)))
    assert "'e: T21 [K]' are not used" in from_file.assumptions[-1]
    page = found.hpcsim.page
    assert len(sentences(page.headline.removeprefix(UNTESTED))) == 3 and next(iter(page.figures)) == "signal"
    assert_nothing_is_cut_off(page)
    # The release has the same points: its column T21 is the signal of its own fit, plus the residual.
    released = np.loadtxt(edges_file, delimiter=",", skiprows=1, usecols=-1)[weights > 0]
    assert abs(page.figures["signal"].figure.axes[0].lines[1].get_ydata() - 1000 * released).max() < 50
    np.testing.assert_array_equal(
        found.hpcsim.plot("residuals").axes[0].lines[0].get_ydata(), sky[weights > 0]
    )
    assert found.hpcsim._repr_html_().count("data:image/png") == 6
    saved = json.loads(found.hpcsim.save(tmp_path).with_name("result.json").read_text())
    assert saved["parameters"]["A"]["median"] == found.parameters.sel(parameter="A", statistic="median")
    found.to_netcdf(tmp_path / "result.nc")
    assert xr.load_dataset(tmp_path / "result.nc").hpcsim.page.headline == page.headline
    with pytest.raises(UserError, match="one value a channel"):
        run.apply(mhz, sky[1:])


def write_spectrum(path, mhz, kelvin):
    np.savetxt(path, np.c_[mhz, kelvin], header="freq[MHz] T[K]")


def test_a_manifest_joins_antennas_that_have_their_own_channels(hpcsim, edges_run, thawed, tmp_path):
    """One is in two sub-bands. The other has the model of a stored run, and so another foreground."""
    rng, folder = np.random.default_rng(0), thawed("global21-robust", 2)[0]
    ripple = 0.05 * np.sin(2 * np.pi * MHZ / 9)
    for name, part in zip(("low", "high"), np.split(np.arange(len(MHZ)), [60]), strict=True):
        write_spectrum(tmp_path / name, MHZ[part], (FOREGROUND + TROUGH + ripple + noise(rng, 10))[part])
    mhz = open_run(folder).reduced("evaluation").channel.values
    wide = 2000 * (mhz / 80) ** -2.5 * (1 + 5e-6 * rng.standard_normal(len(mhz)))
    write_spectrum(tmp_path / "wide", mhz, wide + flattened_gaussian(mhz, TRUTH))
    model = next(folder.glob("models/*")).relative_to(tmp_path)
    (table := tmp_path / "all.csv").write_text(f"file,measurement,model\nlow,$A,\nhigh,$A,\nwide,B,{model}\n")
    hpcsim("apply", edges_run, "--manifest", table, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["verdict"] == "detected" and result["agreement"]["agree"]
    assert result["depth"]["median"] == pytest.approx(0.5, abs=0.03)
    assert [row["name"] for row in result["stability"]] == ["$A alone", "B alone"]
    assert [row["probability_of_ripple"] > 0.5 for row in result["measurements"]] == [True, False]
    channels = pd.read_csv(tmp_path / "out/channels.csv")
    assert channels.measurement.value_counts().to_dict() == {"$A": len(MHZ), "B": len(mhz)}
    assert np.std(channels.flaw_K[: len(MHZ)] - ripple) < 0.015
    for rows, message in (
        ("file,colour\nlow,red", "needs file"),
        ("file,measurement\nlow,a\nlow,b", "each once"),
    ):
        table.write_text(rows)
        with pytest.raises(UserError, match=message):
            open_run(edges_run).apply_files(manifest=table)


def test_disagreement_spikes_and_a_fit_on_an_edge_get_cautions(edges_run):
    rng, deep = (
        np.random.default_rng(1),
        FOREGROUND + 4 * TROUGH + 0.3 * np.isin(np.arange(len(MHZ)), [20, 100]),
    )
    other = {"frequency_mhz": MHZ, "temperature_k": FOREGROUND + noise(rng, 20) + 4 * np.roll(TROUGH, 5)}
    found = open_run(edges_run).apply(MHZ, deep + noise(rng, 10), others=[other])
    cautions = " ".join(found.cautions)
    assert "edge of the job's range of A" in cautions and "disagree about the signal" in cautions
    assert "does not describe measurement 1" in cautions and "describe measurement 2" not in cautions


def test_the_report_calibrates_what_apply_calls(edges_run):
    """The first test spectrum gets no flaw, so `apply` can be given the very same."""
    run = open_run(edges_run)
    spectrum, scored = run.reduced("evaluation").spectrum[0, 0], run.scored("perfect-verdicts")
    found, first = run.apply(spectrum.channel, spectrum), scored.sel(case="signal")[{"realization": 0}]
    assert float(first.ln_bayes) == pytest.approx(float(found.ln_bayes), abs=0.5)
    assert float(first.depth.sel(quantile="median")) == pytest.approx(float(found.depth_median), abs=0.05)
    assert metrics(edges_run)["apply", "perfect", "flawed_false_detection"] == 0
    assert "false detections with flaws" in [row["test"] for row in run.model().tests.outcomes]


def test_nonsense_is_refused(edges_run, tmp_path):
    table = np.column_stack(
        [50.012207 + 0.390625 * np.arange(128), np.random.default_rng(0).uniform(1, 1e8, 128)]
    )
    np.savetxt(tmp_path / "noise.txt", table, header="freq[MHz] T[K]")
    with pytest.raises(UserError, match="from channel to channel"):
        applied(edges_run, tmp_path / "noise.txt")


def test_a_tanh_run_takes_a_power_law_with_or_without_the_cmb_or_a_signal(hpcsim, data, tmp_path):
    reflection = data / "edges/2023_070_11_ant.s1p"
    sets = ['instrument.cases=["perfect", "measured"]', f"instrument.reflection_file={reflection}"]
    folder = run(
        hpcsim,
        "global21-quick",
        tmp_path / "run",
        *SMALL,
        *sets,
        "evaluation.verdicts=1",
        "channels={first_mhz=40, last_mhz=160, count=96}",
    )
    assert metrics(folder)["robust", "measured", "unconverged"] == 0
    mhz, rng, model = np.linspace(40, 160, 96), np.random.default_rng(0), open_run(folder).model("perfect")
    sky = 1400 * (mhz / 80) ** -2.55 * (1 + rng.standard_normal(96) / np.sqrt(120e6 / 95 * 3600 * 1000))
    empty, found = model.apply(mhz, sky), model.apply(mhz, sky + 2.725 + tanh_signal(mhz, TANH_FIDUCIAL))
    assert empty.verdict == "not detected" and "exclude the signals" in empty.hpcsim.page.headline
    assert found.verdict == "detected" and found.depth_lo95 < 0.126 < found.depth_hi95
    for result in (empty, found):  # a row's parameters give that row's signal, with or without a detection
        rows = result.samples.sel(parameter=list(TANH_FIDUCIAL)).values
        np.testing.assert_allclose(result.depths, -tanh_signal(mhz, rows).min(axis=1), atol=1e-5)
        median = np.median(tanh_signal(mhz, rows), axis=0)
        np.testing.assert_allclose(result.signal.sel(statistic="median"), median, atol=1e-5)
    own = found.samples.sel(parameter=list(TANH_FIDUCIAL))
    assert (abs(own.mean("sample") - list(TANH_FIDUCIAL.values())) < 3 * own.std("sample")).all()
    with pytest.raises(UserError, match="--instrument as one of: perfect, measured"):
        open_run(folder).apply(mhz, sky)


def test_the_report_answers_in_three_sentences_and_shows_the_worst_spectrum(edges_run):
    run = existing_run(edges_run)
    page, worst = run.study.report(run), run.scored.read("perfect", "signal_rms_mk").max()
    errors, _, calibration = sentences(page.headline)
    assert float(errors.split()[-2]) == pytest.approx(worst, rel=0.05) and "too few" in calibration
    assert page.figures["errors"].figure.axes[0].lines[0].get_xdata()[-1] == worst
    assert page.figures["posterior"].figure.axes[5].get_ylabel() == r"$\nu_0$ [MHz]"
    assert_nothing_is_cut_off(page)


def test_scoring_resumes(hpcsim, edges_run, tmp_path):
    folder = shutil.copytree(edges_run, tmp_path / "run")
    (folder / "scored.zarr/perfect/means/c.1.0").unlink()
    assert (
        "1 of 3 chunks to score"
        in hpcsim("report", folder / "job.toml", "--out", folder, "--ranks", 1).stdout
    )
    pd.testing.assert_series_equal(metrics(folder), metrics(edges_run))


def test_paper_recipe_reads_the_foreground(hpcsim, tmp_path):
    folder = run(hpcsim, "global21-paper", tmp_path / "run", 'instrument.cases=["perfect"]')
    scores = metrics(folder)
    assert scores["paper", "perfect", "nrmse"] > 0.3
    assert scores["paper-line", "perfect", "nrmse"] < 0.1
    assert scores["paper-line-no-signal", "perfect", "nrmse"] < 0.1
    assert "Table 1, as published" in (folder / "report/index.html").read_text()
    stored = xr.open_zarr(folder / "sims.zarr", group="train", consolidated=False).spectrum
    signal = stored.sel(case="paper-line-perfect") - stored.sel(case="paper-line-no-signal-perfect")
    np.testing.assert_allclose(signal[:, 0], -0.03834, atol=1e-4)  # ARES at 20 MHz, for every model


@pytest.mark.parametrize("storage", ["maps", "seeds"])
def test_stored_spectra_follow_the_papers_equations(hpcsim, tmp_path, storage):
    sets = [f"simulation={{realizations=20, storage='{storage}'}}", "evaluation.realizations=200"]
    sets += ["channels.count=64", "instrument.cases=[simple]"]
    for stage in ("simulate", "reduce"):
        hpcsim(
            stage, "global21-quick", "--out", tmp_path, "--ranks", 1, *(w for s in sets for w in ("--set", s))
        )
    found = xr.open_zarr(tmp_path / "reduced.zarr", group="evaluation").isel(case=0).load()
    mhz, (t0, a1, a2, a3) = found.channel.values, found.parameters.values[:, 7:].T[..., None]
    x = np.log(mhz / 80)
    foreground = t0 * np.exp(a1 * x + a2 * x**2 + a3 * x**3)
    gain = 1 - (0.4 + 0.5 * np.sin(0.044 * mhz + 0.7)) ** 2
    expected = (foreground + tanh_signal(mhz, found.parameters.values[:, :7])) * gain
    sigmas = (found.spectrum.values - expected) / foreground * np.sqrt(140e6 / 63 * 3600 * 1000)
    assert stats.kstest(sigmas.ravel(), "norm").pvalue > 0.001


def test_seeds_and_maps_reduce_to_the_same():
    class Made:
        def __init__(self, arrays):
            self.read = lambda group, name, rows: arrays[name]

    reduced = []
    for storage in ("maps", "seeds"):
        job = read_job("global21-robust", [f"simulation.storage={storage}", "channels.count=64"])
        study, chunk = Global21Study(check(Global21Job, job)), ("train", "realization", range(100, 110))
        reduced.append(study.reduce(*chunk, Made(study.simulate(*chunk)))["features"])
    assert reduced[0].std() > 0.1
    np.testing.assert_array_equal(*reduced)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("signal.ranges.J_ref=[3, 2]", "low below high"),
        ("signal.ranges.A=[0, 1]", "no parameter of this model"),
        ("signal.ranges.T_dz=[0, 1]", "above zero"),
        ("channels.unused=[1024]", "0 to 1023"),
        ("channels.count=10", "needs 36"),
        ('instrument.cases=["measured"]', "reflection_file"),
    ],
)
def test_wrong_settings_name_their_cause(setting, message):
    with pytest.raises(UserError, match=message):
        Global21Study(check(Global21Job, read_job("global21-quick", [setting])))
