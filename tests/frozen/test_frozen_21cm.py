"""What the stored 21-cm runs found in a spectrum, they find again."""

import numpy as np
import pytest

from hpcsim.api import UserError, open_model, open_run, run_job


def assert_holds_the_stored_posterior(result, expected, rms=1e-3):
    found = result.hpcsim.page.result
    assert found["residual_rms_mK"] == pytest.approx(expected["residual_rms_mK"], rel=rms)
    for name, values in expected["parameters"].items():
        own, width = found["parameters"][name], values["hi68"] - values["lo68"]
        assert own["best_fit"] == pytest.approx(values["best_fit"], abs=0.2 * width)
        assert own["lo95"] < values["median"] < own["hi95"]


@pytest.mark.slow
def test_a_run_of_format_1_gives_its_posterior(thawed):
    folder, expected = thawed("global21-robust")
    spectrum = (run := open_run(folder)).reduced("evaluation").spectrum[0, 0]
    result = run.apply(np.asarray(spectrum.channel), np.asarray(spectrum))
    assert_holds_the_stored_posterior(result, expected["apply"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["global21-robust", "global21-drift"])
def test_a_model_file_of_format_2_gives_its_posterior(thawed, name):
    folder, expected = thawed(name, 2)
    result = open_model(next(folder.glob("models/*"))).apply_files([folder / "spectrum.txt"])
    # A scan's stored best fit is the likeliest sample, which least squares improves on.
    assert_holds_the_stored_posterior(result, expected["apply"], 1e-2 if "drift" in name else 1e-3)


def test_the_scores_of_an_earlier_likelihood_never_join_a_new_report(thawed):
    folder = thawed("global21-drift", 2)[0]
    with pytest.raises(UserError, match=r"affects scored.zarr/evaluation\. Add --redo"):
        run_job(folder / "job.toml", folder, ranks=1)
