import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcsim.engine.training import batches
from hpcsim.engine.training.lesson import statistics


def in_pieces(arrays, length):
    return lambda: (
        [array[start : start + length] for array in arrays] for start in range(0, len(arrays[0]), length)
    )


def written(folder, count, size, piece, window):
    index = np.arange(count)
    arrays = [index.astype("f4"), np.outer(index, [1.0, 2, 3])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "WINDOW_BYTES", 32 * window)
        found = batches.Batches(in_pieces(arrays, piece), folder / "samples", size)
    found.write()
    return found


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 70), st.integers(1, 400), st.integers(1, 3))
def test_an_epoch_gives_each_sample_once_and_the_ranks_share_each_batch(
    tmp_path_factory, count, size, piece, window, ranks
):
    found = written(tmp_path_factory.mktemp("batches"), count, size, piece, window)
    for epoch in range(2):
        shares = [
            list(found.epoch(slice(rank, None, ranks), np.random.default_rng(epoch))) for rank in range(ranks)
        ]
        alone = list(found.epoch(slice(None), np.random.default_rng(epoch)))
        assert [length for length, _ in alone] == np.diff([*range(0, count, size), count]).tolist()
        assert sorted(np.concatenate([index for _, (index, _) in alone])) == list(range(count))
        for (_, (index, rows)), *parts in zip(alone, *shares, strict=True):
            np.testing.assert_array_equal(rows, np.outer(index, [1, 2, 3]))
            assert sorted(np.concatenate([part[0] for _, part in parts])) == sorted(index)


def test_a_batch_mixes_the_whole_set_although_a_window_holds_a_tenth(tmp_path):
    found = written(tmp_path, 20_000, 100, 1500, 2000)
    epochs = [[index for _, (index, _) in found.epoch(slice(None), np.random.default_rng(n))] for n in (0, 1)]
    assert np.std([index.mean() for index in epochs[0]]) == pytest.approx(20_000 / np.sqrt(12 * 100), rel=0.2)
    assert np.mean([len(set(index // 8)) for index in epochs[0]]) > 96  # eight skies may share a Galaxy
    assert len(set(epochs[0][0]) & set(epochs[1][0])) < 5


@given(st.integers(1, 50))
def test_statistics_of_pieces_are_numpys_of_the_whole(length):
    values = 1e6 + np.random.default_rng(0).standard_normal((60, 3)) @ np.tri(3)
    (plain,), (crossed,) = (statistics(in_pieces([values], length)(), cross=cross) for cross in (False, True))
    np.testing.assert_allclose(
        [plain.mean, plain.low, plain.high], [values.mean(0), values.min(0), values.max(0)], 1e-14
    )
    np.testing.assert_allclose(plain.variance, values.var(axis=0))
    np.testing.assert_allclose(crossed.variance, np.cov(values.T, ddof=0))
