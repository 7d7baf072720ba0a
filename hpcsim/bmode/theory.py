"""The theory BB and EE spectra, from a few CAMB calls."""

from dataclasses import dataclass

import numpy as np

from hpcsim.bmode.harmonics import LMIN

R_MAX = 0.1  # of the simulations
R_LIMIT = 1.0  # up to which the polynomial holds
CAMB_LMAX = 2500  # lensing moves power from small scales: cut at ell = 47, it would be up to 41% short
_NODES = np.array([0.005, 0.035, 0.07, 0.1])
_EE, _BB = 1, 2  # CAMB's columns
_TAU_STEP = 0.005
TERMS = 1 + len(_NODES)


@dataclass(frozen=True)
class Theory:
    """BB as a polynomial in r, which the consistency relation bends. The constant term is lensing."""

    terms: np.ndarray  # (power of r, ell), µK²
    e_terms: np.ndarray | None = None  # the same for EE, whose constant term is the lensed scalars

    def up_to(self, lmax: int) -> Theory:
        """BB alone."""
        return Theory(self.terms[:, : lmax - 1])

    def e_spectrum(self, r: float | np.ndarray) -> np.ndarray:
        assert self.e_terms is not None
        return Theory(self.e_terms).spectrum(r)

    def spectrum(self, r: float | np.ndarray, *, lensing: float | np.ndarray = 1.0) -> np.ndarray:
        """C_ell (..., ell) in µK², with `lensing` times the lensing power."""
        r = np.asarray(r)[..., None]
        return lensing * self.terms[0] + sum(term * r**n for n, term in enumerate(self.terms[1:], 1))


def compute_tau_slope(lmax: int, *, As: float, ns: float, tau: float, **cosmology: float) -> np.ndarray:
    """d ln C_ell / d tau of the tensor modes, at the fixed As exp(-2 tau) that the temperature measures."""
    import camb

    def tensors(step: float) -> np.ndarray:
        parameters = camb.CAMBparams(WantTensors=True, WantScalars=False, DoLensing=False)
        parameters.set_cosmology(tau=tau + step, **cosmology)
        parameters.InitPower.set_params(As=As * np.exp(2 * step), ns=ns, r=0.01)
        return camb.get_results(parameters).get_tensor_cls(lmax, raw_cl=True)[LMIN:, _BB]

    return np.log(tensors(_TAU_STEP) / tensors(-_TAU_STEP)) / (2 * _TAU_STEP)


def compute_theory(lmax: int, *, As: float, ns: float, **cosmology: float) -> Theory:
    """`cosmology` holds keywords of CAMB's `set_cosmology`. n_t follows the consistency relation."""
    import camb

    parameters = camb.CAMBparams(WantTensors=True)
    parameters.set_cosmology(**cosmology)
    parameters.InitPower.set_params(As=As, ns=ns, r=R_MAX)
    parameters.set_for_lmax(CAMB_LMAX, lens_potential_accuracy=1)
    lensing = camb.get_results(parameters).get_lensed_scalar_cls(lmax, CMB_unit="muK", raw_cl=True)
    parameters.WantScalars = parameters.DoLensing = parameters.WantTransfer = False
    parameters.NonLinear = camb.model.NonLinear_none
    transfers, tensors = camb.get_transfer_functions(parameters), []
    for r in _NODES:
        transfers.power_spectra_from_transfer(camb.InitialPowerLaw().set_params(As=As, ns=ns, r=r))
        tensors.append(transfers.get_tensor_cls(lmax, CMB_unit="muK", raw_cl=True)[LMIN:] / r)

    def terms(column: int) -> np.ndarray:
        powers = np.polynomial.polynomial.polyfit(_NODES, np.array(tensors)[..., column], len(_NODES) - 1)
        return np.vstack([lensing[LMIN:, column], powers])

    return Theory(terms(_BB), terms(_EE))
