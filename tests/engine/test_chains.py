import getdist
import numpy as np
import pandas as pd
import pytest

from hpcsim.engine.report.chains import encode_chain


def test_getdist_loads_a_weighted_chain_whatever_its_parameters_are_called(tmp_path):
    names = ["depth [K]", "depth (K)", "f*", "why?", "#1", "µ", "a\nb", "nu0"]
    rng = np.random.default_rng(0)
    samples, weights = pd.DataFrame(rng.random((200, len(names))), columns=names), rng.random(200)
    ranges = {"depth [K]": (0, 1), "nu0": (0, np.inf)}
    for name, content in encode_chain(samples, np.zeros(200), ranges, weights).items():
        (tmp_path / name).write_bytes(content)
    chain = getdist.loadMCSamples(str(tmp_path / "chain"), no_cache=True)
    tags = ["depth_K", "depth_K_", "f", "why", "1", "parameter", "a_b", "nu0"]
    assert chain.getParamNames().list() == tags
    assert chain.getMeans() == pytest.approx(np.average(samples, axis=0, weights=weights))
    assert [chain.getUpper("depth_K"), chain.getLower("nu0"), chain.getUpper("nu0")] == [1, 0, None]
