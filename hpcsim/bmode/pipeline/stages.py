"""One chunk of each store."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np

from hpcsim.bmode.harmonics import LMIN, Modes
from hpcsim.bmode.inference.cleaning.reduction import Reducer
from hpcsim.bmode.pipeline.assembly import Assembly
from hpcsim.bmode.pipeline.stored import Batch, Skies
from hpcsim.bmode.sky.observe import ForwardModel, blocks
from hpcsim.bmode.sky.sets import SkySet
from hpcsim.bmode.transforms import Transform
from hpcsim.engine.arrays import Arrays
from hpcsim.engine.device import fetch, put
from hpcsim.engine.errors import UserError
from hpcsim.engine.stored.constants import stored_or

_BLOCKS_AT_ONCE = 10


def _maps(model: ForwardModel, sphere: Transform, rows: range, r: np.ndarray) -> Arrays:
    parts = [(block, slice(block.start - rows.start, block.stop - rows.start)) for block in blocks(rows)]
    cmb = sphere.synthesize(np.concatenate([model.draw_cmb(block, r[part]).b for block, part in parts]))
    noise = np.empty((len(rows), len(model.instrument), cmb.shape[1]), np.float32)
    for block, part in parts:
        noise[part] = fetch(sphere.synthesize(put(model.draw_noise(block).b)))
    return {"cmb": cmb, "noise": noise}


def simulate_rows(assembly: Assembly, sky_set: SkySet, axis: str, rows: range) -> Arrays:
    observatory, as_maps = assembly.observatory, sky_set.as_maps
    if axis == "ell":
        arrays = {"window": observatory.window}
        if assembly.job.uses_robust:
            arrays["tau_slope"] = stored_or("tau_slope", lambda: np.pad(assembly.tau_slope, (LMIN, 0)))
        return arrays
    theory = assembly.theory_of_run()
    if axis == "power":
        return {"theory": theory.terms} | ({} if theory.e_terms is None else {"theory_e": theory.e_terms})
    if axis == "realization" and not as_maps:
        return {"r": sky_set.r(rows), "foreground_index": sky_set.foreground_index(rows)}
    model = assembly.forward_model(
        sky_set, theory, observatory.window, with_e=assembly.job.has_e and axis == "model"
    )
    if axis == "realization":
        r = sky_set.r(rows)
        return {"r": r, "foreground_index": sky_set.foreground_index(rows)} | _maps(
            model, observatory.sphere, rows, r
        )
    b, e = Modes.combine(
        lambda *fields: np.stack(fields), *model.draw_foregrounds([assembly.terms(sky_set, n) for n in rows])
    )
    if not np.isfinite(b).all():
        raise UserError(
            f"A draw of {' or '.join(sky_set.foregrounds)} holds NaN or infinite values. Mend the part."
        )
    maps = {"foreground": observatory.sphere.synthesize(b)} if as_maps else {}
    return maps | {"foreground_alm": b} | ({} if e is None else {"foreground_e_alm": e})


def _joined(join: Callable[..., np.ndarray], parts: Sequence[Arrays], axis: int = 0) -> Arrays:
    return {key: join([part[key] for part in parts], axis=axis) for key in parts[0]}


def _reduce_batches(reducer: Reducer, skies: Skies, batches: Iterable[Batch]) -> Arrays:
    reduce = reducer.from_maps if skies.are_maps else reducer.from_harmonics
    parts = []
    for batch in batches:
        if skies.observatory.cut:
            views = [reducer.from_pure(view.pure.b) for view in skies.views(batch, plain=False)]
        else:
            views = [reduce(skies.observed(batch, view).b) for view in range(len(batch.views))]
        part = _joined(np.stack, views, axis=1) if skies.set.crossed else views[0]
        parts.append(part | {"cmb": batch.cmb.b})
    out = _joined(np.concatenate, parts)
    for samples, name in (("cmb", "cl_true"), ("ilc_map", "cl_ilc")):
        if samples in out:
            out[name] = reducer.spectrum(skies.harmonics(out.pop(samples)))
    return out


def reduce_rows(reducer: Reducer, skies: Skies, rows: range) -> Arrays:
    """The reduced arrays of stored realizations. In a crossed set, the second axis is the foreground."""
    batches = skies.batches(rows)
    parts = [
        _reduce_batches(reducer, skies, islice(batches, _BLOCKS_AT_ONCE))
        for _ in blocks(rows)[::_BLOCKS_AT_ONCE]
    ]
    return _joined(np.concatenate, parts) | {"r": skies.read("r", rows), "split": skies.set.split(rows)}
