"""The likelihood of one measured sky, for Cobaya. docs/python.md shows its use."""

from pathlib import Path
from typing import Any

from cobaya.likelihood import Likelihood as CobayaLikelihood

from hpcsim.bmode.harmonics import LMIN
from hpcsim.bmode.inference.likelihood.cleaned import Likelihood
from hpcsim.bmode.inference.spectra.cleaned import CleanedSky
from hpcsim.bmode.theory import CAMB_LMAX
from hpcsim.engine.arrays import load_arrays
from hpcsim.engine.errors import UserError


class BModes(CobayaLikelihood):
    """`file` is the likelihood.safetensors of a result. The error's level and the gain are integrated out."""

    type = "CMB"
    file: str = ""

    def initialize(self) -> None:
        arrays, notes = load_arrays(Path(self.file)) or ({}, None)
        if notes != CleanedSky.FILE_MARK:
            raise UserError(
                f"file = {self.file!r} is missing, damaged, or not the likelihood.safetensors of a result."
            )
        self._likelihood = Likelihood(CleanedSky(**arrays))

    def get_requirements(self) -> dict[str, Any]:
        return {"Cl": {"bb": CAMB_LMAX}}  # far beyond the data, or a theory's lensing would come out low

    def logp(self, **_: float) -> float:
        cl = self.provider.get_Cl(ell_factor=False, units="muK2")["bb"]
        return self._likelihood(cl[LMIN : self._likelihood.sky.scales.edges[-1]])
