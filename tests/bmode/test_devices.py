"""The array code under torch. Its CPU checks the values, and `meta` that no array stays behind on the host."""

import numpy as np
import pytest
import torch

from hpcsim.bmode.galaxy import paint_galaxies
from hpcsim.bmode.harmonics import count_modes
from hpcsim.bmode.ilc import covariance, ilc_weights, moment_spectra, pixel_ilc
from hpcsim.bmode.inference.cleaning.network.loss import Loss
from hpcsim.bmode.inference.cleaning.separation import Separator
from hpcsim.bmode.sky.observatory import Observatory
from hpcsim.bmode.transforms import transform
from hpcsim.engine import device
from hpcsim.engine.streams import stream

GPU = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not device.count_gpus(), reason="torch sees no GPU")]
)


def chain(echo, lmax=20):
    """Galaxies with a CMB and noise, through maps and back, to their ILC."""
    rng, sphere = np.random.default_rng(0), transform(16, lmax)
    galaxies = paint_galaxies([stream(1, "train", "galaxy", n) for n in range(6)], echo, lmax)
    noise = rng.standard_normal((6, len(echo), count_modes(lmax))) * echo.depth_uk_arcmin[:, None] / 3438
    alm = sphere.analyze(sphere.synthesize(galaxies[:, :, 1] + device.put(noise + 0.01 * noise[:, 8:9])))
    return galaxies, alm, pixel_ilc(alm)[0], ilc_weights(covariance(alm), moment_spectra(echo))


@pytest.mark.parametrize("name", ["cpu", GPU])
def test_a_stream_gives_the_same_sky_on_any_device(echo, name):
    expected = chain(echo)
    with device.using(name):
        found = chain(echo)
    assert {array.device.type for array in found} == {name}
    for ours, theirs, tolerance in zip(found, expected, (2e-5, 2e-5, 0.03, 0.03), strict=True):
        assert np.max(np.std(device.fetch(ours) - theirs, axis=-1) / np.std(theirs, axis=-1)) < tolerance


def test_galaxies_transforms_and_the_ilc_stay_on_their_device(echo):
    with device.using("meta"):
        assert {array.device.type for array in chain(echo)} == {"meta"}


def test_the_blind_network_and_its_gradient_stay_on_their_device(echo):
    observatory = Observatory(instrument=echo, nside=8, lmin=None, lmax=20, beam_fwhm_deg=9.0)
    axes, network = Separator.axes(observatory), Loss(observatory, 16, lensing=1).to("meta")
    arrays = [torch.empty(2, 2, *own.values(), device="meta") for own in (axes["ilc_alm"], *axes.values())]
    gradients = torch.autograd.grad(network(*arrays).sum(), list(network.parameters()))
    assert {part.device.type for part in gradients} == {"meta"}
