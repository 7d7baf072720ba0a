"""Polarization on a Gauss-Legendre grid, in torch, with the sky cut into patches.

Harmonics are complex, E + iB, and maps are Q + iU. So a rotation of the polarization angle is a phase in both.
A smooth function on the sky is given by its values at the nodes, which are the patches' corners.
"""

import math

import ducc0
import numpy as np
import torch
from torch import Tensor, nn

from hpcsim.bmode.harmonics import LMIN, degrees_and_orders

ROWS = COLUMNS = 16  # of patches, each 11 degrees high and 22 wide at the equator
NODES = (ROWS + 1) * COLUMNS


class Tables(nn.Module):
    """A module whose constant arrays follow it to a device, and are not stored with its weights."""

    def keep(self, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            kind = {"f": torch.float32, "c": torch.complex64}.get(array.dtype.kind, torch.int64)
            self.register_buffer(
                name, torch.tensor(np.ascontiguousarray(array), dtype=kind), persistent=False
            )


def _legendre(lmax: int, theta: np.ndarray, orders: np.ndarray) -> np.ndarray:
    """(order, ring, ell): Q + iU of a unit coefficient, without its phase."""
    degree = np.concatenate([np.arange(m, lmax + 1) for m in range(lmax + 1)])
    table = np.zeros((len(orders), len(theta), lmax - 1))
    for ell in range(LMIN, lmax + 1):
        alm = np.array([degree == ell, 0 * degree], complex)
        q, u = ducc0.sht.alm2leg(alm=alm, lmax=lmax, theta=theta, spin=2)[..., np.minimum(abs(orders), lmax)]
        table[..., ell - LMIN] = ((q.real - np.sign(orders) * u.imag) * (abs(orders) <= ell)).T
    return np.where(abs(table) < 1e-15, 0, table)  # denormal numbers are slow


def _unit_vectors(theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    theta, phi = (angle.ravel() for angle in np.meshgrid(theta, phi, indexing="ij"))
    return np.array([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)]).T


class Grid(Tables):
    """Exact up to `lmax`. Its maps are (sky, patch, field, pixel), and its harmonics (sky, field, mode)."""

    legendre: Tensor
    ring_area: Tensor
    area: Tensor  # (patch, pixel), as shares of the sky
    node_area: Tensor  # (node), as shares too
    corners: Tensor  # (patch, 4): its nodes
    blend: Tensor  # (4, pixel): bilinear weights of the corners
    _sources: Tensor
    _factors: Tensor
    _places: Tensor
    _shares: Tensor

    def __init__(self, lmax: int) -> None:
        super().__init__()
        self.lmax, self.rings = lmax, ROWS * math.ceil((lmax + 1) / ROWS)
        height, weights = np.polynomial.legendre.leggauss(self.rings)
        self.theta, self.phi = np.arccos(-height), np.arange(2 * self.rings) * np.pi / self.rings
        self._shape = tall, wide = self.rings // ROWS, 2 * self.rings // COLUMNS
        orders = np.fft.fftfreq(2 * self.rings, 0.5 / self.rings).round().astype(int)
        ell, m = np.arange(LMIN, lmax + 1), orders[:, None]
        exists, half = abs(m) <= ell, np.where(m == 0, 0.5, 0.5**0.5)
        degree, order = degrees_and_orders(lmax)
        norm = np.where(order == 0, 0.5, 0.5**0.5) * np.where(order < 0, 1j, 1)
        row, column = np.divmod(np.arange(ROWS * COLUMNS), COLUMNS)
        down, along = ((np.arange(size) + 0.5) / size for size in self._shape)
        self.keep(
            legendre=_legendre(lmax, self.theta, orders),
            ring_area=weights * np.pi / self.rings,
            area=np.repeat(weights.reshape(ROWS, tall)[row], wide, axis=1) / (4 * self.rings),
            corners=np.array(
                [(row + i) * COLUMNS + (column + j) % COLUMNS for i in (0, 1) for j in (0, 1)]
            ).T,
            blend=np.array([np.outer(a, b).ravel() for a in (1 - down, down) for b in (1 - along, along)]),
            # A complex coefficient mixes the two real modes of its ell and |m|, and the reverse.
            _sources=np.array([(ell * (ell + 1) - LMIN**2 + sign * abs(m)) * exists for sign in (1, -1)]),
            _factors=np.array([half * exists, np.where(m == 0, 1, -1j * np.sign(m)) * half * exists])[
                ..., None
            ],
            _places=np.array(
                [sign * abs(order) % len(orders) * len(ell) + degree - LMIN for sign in (1, -1)]
            ),
            _shares=np.array([norm, np.where(order < 0, -norm, norm)])[..., None],
        )
        self.keep(node_area=self.node_shares(np.ones((self.rings, 2 * self.rings))))

    def synthesize(self, alm: Tensor, filters: Tensor | None = None) -> Tensor:
        """With `filters` (band, ell), the fields are those of the first band, then of the next."""
        skies, (tall, wide) = len(alm), self._shape
        modes = alm.flatten(0, 1).T.contiguous()
        mixed = modes[self._sources[0]] * self._factors[0] + modes[self._sources[1]] * self._factors[1]
        mixed = torch.view_as_real(mixed)
        if filters is not None:
            mixed = mixed.view(*mixed.shape[:2], skies, 1, -1) * filters.T[:, None, :, None]
        waves = torch.view_as_complex((self.legendre @ mixed.flatten(2)).unflatten(2, (-1, 2)))
        maps = torch.fft.ifft(waves, dim=0, norm="forward").view(COLUMNS, wide, ROWS, tall, skies, -1)
        return maps.permute(4, 2, 0, 5, 3, 1).reshape(skies, ROWS * COLUMNS, -1, tall * wide)

    def analyze(self, maps: Tensor, lmax: int) -> Tensor:
        (skies, _, fields, _), (tall, wide) = maps.shape, self._shape
        rings = maps.reshape(skies, ROWS, COLUMNS, fields, tall, wide).permute(2, 5, 1, 4, 0, 3)
        waves = torch.fft.fft(rings.reshape(2 * self.rings, self.rings, -1), dim=0)
        mixed = self.legendre.mT @ (torch.view_as_real(waves).flatten(2) * self.ring_area[:, None])
        mixed = torch.view_as_complex(mixed.unflatten(2, (-1, 2))).flatten(0, 1)
        count = (lmax + 1) ** 2 - LMIN**2
        first, second = (
            mixed.index_select(0, self._places[i, :count]) * self._shares[i, :count] for i in (0, 1)
        )
        return (first + second).T.unflatten(0, (skies, fields))

    def at_corners(self, nodes: Tensor) -> Tensor:
        """(sky, patch, 4, value) from (sky, node, value)."""
        return nodes.index_select(1, self.corners.flatten()).unflatten(1, (-1, 4))

    def interpolate(self, nodes: Tensor) -> Tensor:
        """Real maps from (sky, node, field)."""
        return self.at_corners(nodes).mT @ self.blend

    def to_nodes(self, patches: Tensor) -> Tensor:
        """(node, value): the sum of what each patch (patch, 4, value) gives to its corners."""
        total = patches.new_zeros(NODES, patches.shape[-1])
        return total.index_add_(0, self.corners.flatten(), patches.flatten(0, 1))

    def in_patches(self, values: np.ndarray) -> np.ndarray:
        """(patch, ..., pixel) from (ring, longitude, ...)."""
        tall, wide = self._shape
        blocks = np.moveaxis(values.reshape(ROWS, tall, COLUMNS, wide, -1), (1, 3), (3, 4))
        return blocks.reshape(ROWS * COLUMNS, *values.shape[2:], tall * wide)

    @property
    def _node_angles(self) -> tuple[np.ndarray, np.ndarray]:
        tall, wide = self._shape
        between = (self.theta[tall - 1 : -1 : tall] + self.theta[tall::tall]) / 2
        return np.concatenate([[0], between, [np.pi]]), self.phi[::wide] - self.phi[1] / 2

    def on_healpix(self, nodes: np.ndarray, nside: int) -> np.ndarray:
        """A RING map, from the values at the nodes."""
        from scipy.interpolate import interpn

        (theta, phi), values = self._node_angles, nodes.reshape(ROWS + 1, COLUMNS)
        angles = ducc0.healpix.Healpix_Base(nside, "RING").pix2ang(np.arange(12 * nside**2))
        angles[:, 1] = (angles[:, 1] - phi[0]) % (2 * np.pi)
        return interpn((theta, np.linspace(0, 2 * np.pi, COLUMNS + 1)), np.c_[values, values[:, 0]], angles)

    def _means(self, places: np.ndarray, shares: np.ndarray, fwhm_deg: float) -> np.ndarray:
        """(node, place). A node far from every place that has a share takes the nearest."""
        cosines = np.where(
            shares > 1e-3 * shares.max(), _unit_vectors(*self._node_angles) @ places.T, -np.inf
        )
        kernel = np.exp(
            (cosines - cosines.max(axis=1, keepdims=True)) * 8 * np.log(2) / np.radians(fwhm_deg) ** 2
        )
        kernel[kernel < 1e-12] = 0  # denormal numbers are slow
        return kernel / (kernel @ shares)[:, None]

    def smoothing(self, fwhm_deg: float, pattern: np.ndarray) -> np.ndarray:
        """(node, patch): from a map's share in each patch to its Gaussian mean around each node.

        That is over the mean of a `pattern` (ring, longitude).
        """
        tall, wide = self._shape
        patches = _unit_vectors(self.theta.reshape(-1, tall).mean(1), self.phi.reshape(-1, wide).mean(1))
        return self._means(patches, np.sum(self.area.numpy() * self.in_patches(pattern), axis=1), fwhm_deg)

    def node_shares(self, pattern: np.ndarray) -> np.ndarray:
        """(node): of a map (ring, longitude), which add up to its mean."""
        values = torch.from_numpy(self.in_patches(pattern)).float() * self.area
        return self.to_nodes(self.blend @ values[..., None])[:, 0].numpy()

    def extension(self, pattern: np.ndarray) -> np.ndarray:
        """(node, node): gives the nodes where a pattern vanishes the values of those nearby where it does not."""
        shares = self.node_shares(pattern)
        presence = np.minimum(5 * shares / self.node_area.numpy(), 1)
        nearby = self._means(_unit_vectors(*self._node_angles), shares, 20) * shares
        return np.diag(presence) + (1 - presence)[:, None] * nearby
