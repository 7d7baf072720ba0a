"""The units of users' maps, in their usual spellings."""

import re
from typing import NamedTuple

CHOICES = "K_CMB, mK_CMB, uK_CMB, K_RJ, mK_RJ, uK_RJ or MJy/sr"
_PREFIXES = {"": 1e6, "m": 1e3, "milli": 1e3, "u": 1.0, "mu": 1.0, "micro": 1.0, "n": 1e-3}
_TEMPERATURE = re.compile(
    f"(?P<prefix>{'|'.join(_PREFIXES)})k(elvin)?"
    "((?P<uK_CMB>cmb|thermo(dynamic)?)|(?P<uK_RJ>rj|rayleighjeans|ant(enna)?))?"
)
_INTENSITY = re.compile("(?P<prefix>[mk]?)jy(per)?(sr|ster(adian)?)1?")


class Unit(NamedTuple):
    """`scale` times `base`. A temperature that says neither CMB nor RJ has the base "uK"."""

    scale: float
    base: str


def parse_unit(text: str) -> Unit | None:
    plain = re.sub(r"\\mathrm|\\rm|[^a-z0-9]", "", text.casefold().replace("\u03bc", "u"))
    if found := _TEMPERATURE.fullmatch(plain):
        return Unit(
            _PREFIXES[found["prefix"]], next((base for base in ("uK_CMB", "uK_RJ") if found[base]), "uK")
        )
    if found := _INTENSITY.fullmatch(plain):
        return Unit({"": 1, "k": 1e3, "m": 1e-3 if "mJy" in text else 1e6}[found["prefix"]], "Jy/sr")
    return None
