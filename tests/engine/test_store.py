import shutil

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.engine.arrays import load_arrays, save_arrays
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json, write_json
from hpcsim.engine.store import Store
from hpcsim.engine.study import Group, Table, Variable

VALUES = np.arange(23.0 * 4).reshape(23, 4)


def filled(folder):
    table = Table(
        "row", 23, 5, {"x": Variable({"column": 4}, "float64", "K"), "blank": Variable({}, "int32", "1")}
    )
    groups = [Group("train", {}, [table], {"column": list("abcd")})]
    store = Store(
        folder / "s.zarr",
        folder / "records",
        groups,
        lambda _, __, rows: {"x": VALUES[rows], "blank": np.full(len(rows), -1)},
    )
    store.create()
    for chunk in store.pending():
        store.make(chunk)
    return store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return filled(tmp_path_factory.mktemp("store"))


@given(st.integers(0, 22), st.integers(1, 23))
def test_any_rows_read_back(store, start, count):
    rows = range(start, min(start + count, 23))
    np.testing.assert_array_equal(store.read("train", "x", rows), VALUES[rows])


def test_xarray_opens_it_with_names_units_and_version(store):
    found = xr.open_zarr(store.path, group="train")
    assert (found.x.dims, found.x.units, found.format_version) == (("row", "column"), "K", 2)
    np.testing.assert_array_equal(found.x.sel(column="b"), VALUES[:, 1])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:50]),
        lambda path: path.write_bytes(b""),
        lambda path: shutil.copy(path.with_name("c.0.0"), path),
        flip,
    ],
    ids=["deleted", "cut", "emptied", "replaced by another", "bit flipped"],
)
def test_a_damaged_chunk_is_made_again_and_named(tmp_path, damage, capsys):
    store = filled(tmp_path)
    damage(store.path / "train/x/c.2.0")
    np.testing.assert_array_equal(store.read("train", "x"), VALUES)
    assert "s.zarr/train chunk 2 (row 10 to 14) is damaged" in capsys.readouterr().out


def test_creating_again_mends_the_metadata_and_keeps_the_chunks(tmp_path):
    store = filled(tmp_path)
    (store.path / "train/x/zarr.json").write_text("{")
    store.create()
    assert store.pending() == []
    np.testing.assert_array_equal(xr.open_zarr(store.path, group="train").x, VALUES)


def test_damaged_weights_are_not_loaded(tmp_path):
    save_arrays(tmp_path / "w", {"x": VALUES}, {"epoch": 3})
    assert load_arrays(tmp_path / "w")[1] == {"epoch": 3}
    flip(tmp_path / "w")
    assert load_arrays(tmp_path / "w") is None


def forget_sketches(store):
    """As the releases up to format 2 stored their records."""
    for path in store.records.glob("train/*.chunk"):
        write_json(path, {key: seal for key, seal in read_json(path).items() if key in ("x", "blank")})


@pytest.mark.parametrize("sketched", [True, False])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), flip], ids=["deleted", "bit flipped"])
@pytest.mark.parametrize(
    "other",
    [
        1.001 * VALUES,
        VALUES[:, ::-1],
        np.where(VALUES == 45, 46, VALUES),
        np.where(VALUES == 45, np.nan, VALUES),
    ],
    ids=["scaled", "reordered", "one value", "one NaN"],
)
def test_other_values_never_take_a_chunks_place(tmp_path, other, damage, sketched):
    store = filled(tmp_path)
    sketched or forget_sketches(store)
    store.maker = lambda _, __, rows: {"x": other[rows], "blank": np.full(len(rows), -1)}
    damage(store.path / "train/x/c.2.0")
    for _ in range(2):
        store.create()
        with pytest.raises(UserError, match="comes out different"):
            store.verify()
    assert store.pending() == [("train", "row", 2)]


@pytest.mark.parametrize("sketched", [True, False])
def test_another_machines_rounding_is_accepted_and_named(tmp_path, sketched, capsys):
    store = filled(tmp_path)
    sketched or forget_sketches(store)
    store.maker = lambda _, __, rows: {"x": VALUES[rows] * (1 + 1e-7), "blank": np.full(len(rows), -1)}
    (store.path / "train/x/c.2.0").unlink()
    store.verify()
    assert store.pending() == [] and "x is rounded differently" in capsys.readouterr().out
