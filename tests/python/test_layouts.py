"""Arrays of many axes, and arrays as indices."""

import numpy as np
import pytest
import torch

import peerlane as pl


def test_any_number_of_axes_on_either_side(move):
    patches = np.arange(2 * 2 * 3 * 4 * 2 * 7 * 4 * 2 * 7.0).reshape(2, 2, 3, 4, 2, 7, 4, 2, 7)
    qubits = np.arange(2.0**12).reshape([2] * 12)
    for source in (
        patches.transpose(0, 3, 6, 4, 7, 2, 1, 5, 8),
        qubits.T,
        qubits[::-1, :, ::-1].T,
        np.broadcast_to(qubits[(slice(None), None) * 6], [2] * 18),
        qubits.reshape([1] * 20 + [2] * 12),
    ):
        move(source, dense := np.zeros(source.shape))
        move(dense, reverse := np.zeros(source.shape[::-1]).T)
        assert (dense == source).all() and (reverse == source).all()


def test_more_axes_than_numpy_has(rt):
    source = torch.arange(1024).reshape([2] * 10 + [1] * 60).permute(*range(69, -1, -1))
    got = np.frombuffer(rt.device(0).read(source).get(), "i8")
    assert (got == np.arange(1024).reshape([2] * 10).T.ravel()).all()


def test_views_of_many_axes_conflict_by_their_bytes(rt):
    a, x = rt.device(0), np.zeros([3] * 10, "u1")
    corners, rest = x[(slice(0, 2),) * 10].T, x[2]
    held = a.receive(1, corners)
    a.read(rest).get()
    behind = [a.read(x[(1,) * 9][1:2]), a.read(a.wrap(corners).slice(5, 700))]
    assert not any(read.wait_for(0.01) for read in behind)
    a.send(1, b"\7" * 1024)
    assert [bytes(read.get()) for read in behind] == [b"\7", b"\7" * 700]
    assert held.get().bytes == x.sum() / 7 == 1024
    with pytest.raises(pl.InvalidArgument, match="twice"):
        a.receive(1, a.wrap(x).strided([2] * 10, [3**i for i in range(9)] + [0], 1))


def test_indices_may_be_any_array_of_integers(rt):
    a = rt.device(0)
    pool = a.allocate(bytes(range(200)))
    kinds = (torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64)
    for indices in (
        *(torch.tensor([[3, 0], [127, 0], [1, 0]], dtype=kind)[:, 0] for kind in kinds),
        *(np.array([1, 127, 3], kind)[::-1] for kind in ("u4", "u8", ">i2")),
        (3, np.int8(127), 1),
    ):
        assert list(a.read(pool.blocks(1, indices)).get()) == [3, 127, 1]
    assert a.read(pool.blocks(1, np.array([199], "u1"))).get()[0] == 199
    assert pool.blocks(1, torch.tensor([])).size() == 0 and pool.blocks(2, range(3)).size() == 6
    for wrong, text in [
        (torch.tensor([0, -100], dtype=torch.int8), "index 1 is -100"),
        (torch.tensor([1.0]), "float32"),
        (torch.tensor([True]), "bool"),
        (torch.tensor([[1]]), "2 dimensions"),
    ]:
        with pytest.raises(pl.InvalidArgument, match=text):
            pool.blocks(1, wrong)
    with pytest.raises(TypeError, match="integers"):
        pool.blocks(1, [1.5])
