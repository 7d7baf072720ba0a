import numpy as np

from hpcsim.bmode.galaxy import FAMILY_VERSION, random_galaxy
from hpcsim.engine.streams import stream

# Channels 0, 8 and 19 of ECHO at the modes 0, 100 and 2299, as release 0.1.0 drew them.
PINNED = {
    1: [
        [6.0541, 2.0901, -7538.7],
        [-14.378, -0.35556, -10738.0],
        [8.866, -0.034393, -649.56],
        [10.711, -0.05905, 4538.2],
        [-6.8726, 0.017242, 1466.3],
        [2.0333, 0.18367, 363.58],
    ]
}


def test_the_family_changes_only_with_its_version(echo):
    found = [
        random_galaxy(stream(1, "train", "galaxy", n), echo, 47)[[0, 8, 19], [0, 100, 2299]] for n in range(6)
    ]
    np.testing.assert_allclose(found, PINNED[FAMILY_VERSION], rtol=1e-3)
