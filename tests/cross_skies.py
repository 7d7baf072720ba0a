"""Cross-spectra of an experiment like the Simons Observatory's, as matrices (bin, channel, channel) of D_ell."""

import numpy as np

from hpcsim.bmode.inference.likelihood.peak import Templates
from hpcsim.bmode.sky.cross import CrossSpectra, as_pairs, knox_covariance, padded

GHZ = np.array([27, 39, 93, 145, 225, 280.0])
ELL = np.arange(2, 301)
TO_DL = ELL * (ELL + 1) / (2 * np.pi)
WINDOWS = np.array([((low <= ELL) & (low + 10 > ELL)) * TO_DL / 10 for low in range(30, 300, 10)])
MODES = 0.1 * (WINDOWS > 0) @ (2 * ELL + 1)
TEMPLATES = Templates(2e-6 / (1 + (ELL / 400) ** 2), 0.07 * np.exp(-(np.log(ELL / 80) ** 2) / 0.7) / TO_DL)


def in_cmb_units(ghz, law, pivot):
    x = 0.0479924 * np.append(ghz, pivot) / 2.7255
    values = law(np.append(ghz, pivot)) * np.expm1(x) ** 2 / (x**2 * np.exp(x))
    return values[:-1] / values[-1]


def signal(r=0, lensing=1, A_dust=14, beta_dust=1.54, epsilon=0.2, delta_dust=1, beta_rms=0, ghz=GHZ):
    """`beta_rms` is that of a dust index that is drawn anew in each pixel."""
    dust = in_cmb_units(ghz, lambda nu: nu ** (beta_dust + 1) / np.expm1(0.0479924 * nu / 19.6), 353)
    sync, x, ell = in_cmb_units(ghz, lambda nu: nu**-3.1, 23), np.log(ghz / 353), ELL[:, None, None] / 80
    dust, sync = np.sqrt(A_dust) * dust, np.sqrt(2) * sync
    coherence = delta_dust ** (((x[:, None] - x) / np.log(217 / 353)) ** 2 * ell)
    dl = np.outer(dust, dust) * ell**-0.4 * coherence * np.exp((beta_rms * (x[:, None] + x)) ** 2 / 2)
    dl += (
        np.outer(sync, sync) * ell**-0.7
        + epsilon * (np.outer(dust, sync) + np.outer(sync, dust)) * ell**-0.55
    )
    cmb = WINDOWS @ (lensing * TEMPLATES.lensing + r * TEMPLATES.tensors)
    return np.tensordot(WINDOWS / TO_DL, dl, 1) + cmb[:, None, None]


def noise(ghz=GHZ):
    depths = np.interp(ghz, GHZ, [35, 21, 2.6, 3.3, 6.3, 16])
    return WINDOWS.sum(axis=1)[:, None, None] * np.diag(np.radians(depths / 60) ** 2)


def draw(sky, rng):
    """From Gaussian modes, with the noise's bias taken out."""
    roots = np.linalg.cholesky(sky + noise())
    modes = [root @ rng.normal(size=(6, round(count))) for root, count in zip(roots, MODES, strict=True)]
    return np.array([own @ own.T / own.shape[1] for own in modes]) - noise()


def spectra(measured, *, few_modes=False, ghz=GHZ):
    """With `few_modes` it has what Hamimeche-Lewis needs."""
    fiducial, own = as_pairs(signal(ghz=ghz)), as_pairs(noise(ghz))
    return CrossSpectra(
        labels=tuple(f"band{index + 1}" for index in range(len(ghz))),
        bands=tuple(padded(np.array([float(one)]), np.ones(1)) for one in ghz),
        bandpowers=as_pairs(measured),
        windows=WINDOWS[:, None],
        covariance=knox_covariance(fiducial, own, MODES),
        **({"noise": own, "fiducial": fiducial} if few_modes else {}),
    )
