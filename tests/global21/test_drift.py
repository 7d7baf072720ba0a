"""Drift scans: beams, skies, and a small job through every stage."""

import json
import shutil
from dataclasses import fields

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from drift_edges import job
from edges_mocks import MHZ, TROUGH, Scans, sky_maps
from pyuvdata import ShortDipoleBeam

from hpcsim import api
from hpcsim.global21.beam import dipole
from hpcsim.global21.io.beams import read_beam
from hpcsim.global21.io.skies import read_sky
from hpcsim.global21.sky.drift import NSIDE, Doubts, Sky, Telescope, sky_of

pytestmark = pytest.mark.usefixtures("one_core")
NO_DOUBT = Doubts(**{field.name: 0.0 for field in fields(Doubts)})


@pytest.fixture(scope="module")
def scans(data):
    return Scans(data, map_mhz=408, turn_deg=0.5, tilt_deg=0.2)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    return api.run_job(
        job(
            data,
            folder,
            **{"simulation.realizations": 1500, "evaluation.realizations": 4, "evaluation.verdicts": 2},
        ),
        folder / "run",
        ranks=1,
    )


def test_an_even_sky_looks_the_same_through_any_beam():
    telescope = Telescope.of(dipole(50, 100), MHZ, latitude_deg=40, azimuth_deg=30, bins=3)
    sky = Sky(np.full(12 * NSIDE**2, 1500.0), np.full(12 * NSIDE**2, -2.4))
    scan = telescope.scan(sky, MHZ, NO_DOUBT, np.random.default_rng(0))
    np.testing.assert_allclose(scan, np.tile(1500 * (MHZ / 75) ** -2.4 + 2.7255, (3, 1)), atol=1e-5)


def test_a_scan_through_the_feko_beam_is_an_independent_ones(data, scans):
    telescope = Telescope.of(
        read_beam(data / "edges/beam_low_default.txt.xz", MHZ),
        MHZ,
        latitude_deg=-26.7,
        azimuth_deg=0,
        bins=12,
    )
    ours = telescope.scan(sky_of({408: sky_maps(data, NSIDE)[408]}), MHZ, NO_DOUBT, np.random.default_rng(0))
    np.testing.assert_allclose(ours, scans.draw(np.random.default_rng(0), 0)[0], rtol=0.03)
    assert ours[:, 60].argmax() in (8, 9)  # the Galactic centre passes at 17.8 h


def test_a_beam_from_pyuvdata_keeps_its_orientation(tmp_path):
    """Its first feed points east, and a short dipole is blind along itself."""
    axes = {
        "axis1_array": np.radians(np.arange(0, 360.0, 5)),
        "axis2_array": np.radians(np.arange(0, 91.0, 5)),
    }
    ShortDipoleBeam().to_uvbeam(np.linspace(45e6, 105e6, 7), beam_type="efield", **axes).write_beamfits(
        tmp_path / "b.fits"
    )
    azimuth, elevation = np.random.default_rng(0).uniform([-3, 0], [3, 1.5], (20, 2)).T
    power = read_beam(tmp_path / "b.fits", MHZ).power(azimuth, elevation)
    np.testing.assert_allclose(power[:, 0], 1 - (np.cos(elevation) * np.sin(azimuth)) ** 2, atol=0.01)
    with pytest.raises(api.UserError, match="span 40 to"):
        read_beam(tmp_path / "b.fits", np.array([40.0, 90]))
    (tmp_path / "cut.txt").write_text("#FREQUENCY 40 MHz\naz 0 1 2\naz 1 1")
    with pytest.raises(api.UserError, match="no FEKO beam"):
        read_beam(tmp_path / "cut.txt", MHZ)


def test_a_sky_is_read_in_any_frame_and_unit_or_refused(data, tmp_path):
    sky, path = sky_maps(data, 64)[408], tmp_path / "sky.fits"
    turned = hp.Rotator(coord="GC").rotate_map_pixel(sky)
    hp.write_map(path, hp.reorder(1000 * turned, r2n=True), nest=True, coord="C", column_units="mK")
    assert np.median(abs(read_sky(path, 408) / hp.ud_grade(sky, NSIDE) - 1)) < 0.01
    for values, mhz, message in (
        (turned, 408, "Galactic plane"),
        (sky, 45, "under its frequency"),
        (sky * (sky < 99), 408, "whole sky"),
    ):
        hp.write_map(path, values, overwrite=True)
        with pytest.raises(api.UserError, match=message):
            read_sky(path, mhz)


def test_the_report_scores_the_depth(run):
    scores = run.metrics.set_index("metric").value
    assert scores.depth_rms_mK < 70 and scores.false_detection == 0 and scores.detection >= 0.75


def test_an_outside_scan_gets_its_verdict_from_a_file_of_days_and_the_model_alone(
    hpcsim, run, scans, tmp_path
):
    rng, rows = np.random.default_rng(1), []
    for day in ("2016-250", "2016-251"):
        scan, passing = scans.draw(rng, 35)
        for hours, spectrum in zip(range(1, 24, 2), scan + TROUGH * passing, strict=True):
            weights = rng.random(len(MHZ)) > 0.03
            own = {
                "Date": day,
                "LST [h]": hours,
                "freq [MHz]": MHZ,
                "T [K]": np.where(weights, spectrum, 9e9),
                "weight": 1 * weights,
            }
            rows += [pd.DataFrame(own)] * (hours != 17)
    pd.concat(rows).sample(frac=1, random_state=0).to_csv(tmp_path / "scan.csv", index=False)
    hpcsim(
        "apply",
        shutil.copy(run.folder / "models/drift.safetensors", tmp_path),
        tmp_path / "scan.csv",
        "--out",
        tmp_path / "out",
    )
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["verdict"] == "detected" and result["depth"]["median"] == pytest.approx(0.5, abs=0.1)
    # This sky is not the simulated one, and so small a run may need its widest foreground for it.
    expected = "own tests", "rests on the prior", "needs the widest model"
    assert all(any(words in caution for words in expected) for caution in result["cautions"])
    assert len(result["stability"]) == 3


def test_a_ripple_in_the_gain_is_fitted_as_one_and_not_as_a_trough(run, scans):
    rng = np.random.default_rng(3)
    scan = scans.draw(rng, 25)[0]
    flaw = 1e-4 * scan * np.sin(2 * np.pi * MHZ / 20)
    found = run.apply(MHZ, scan + flaw, lst_hours=np.arange(1, 24, 2))
    assert found.verdict != "detected" and found.ripple_probability > 0.9
    assert np.corrcoef(found.flaw.sel(statistic="median"), flaw.mean(axis=0))[0, 1] > 0.8


def test_an_empty_sky_is_not_detected_and_a_scan_from_elsewhere_gets_a_caution(run, scans):
    scan, hours = scans.draw(np.random.default_rng(2), 25)[0], np.arange(1, 24, 2)
    found = run.apply(MHZ, scan, lst_hours=hours)
    assert found.verdict == "not detected" and found.depth_upper95 < 1
    assert "unlike the simulated ones" in " ".join(run.apply(MHZ, scan, lst_hours=(hours + 6) % 24).cautions)
    with pytest.raises(api.UserError, match=r"sidereal time 0 h.*\(1, 3, 5"):
        run.apply(MHZ, scan, lst_hours=hours - 1)
