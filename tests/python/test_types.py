"""Element types, and the parts of lists and dicts."""

import array
import ctypes
from collections import UserDict
from types import MappingProxyType

import numpy as np
import pytest
import torch

import peerlane as pl

KERNELS = """
#include <peerlane/arguments.cuh>
__global__ void pointer(const float* x) {}
__global__ void span(peerlane::Span<const float> x) {}
__global__ void tensor(peerlane::TensorSpan<const float, 1> x) {}
"""


def holding(kind, value=0):
    """16 bytes of a type of NumPy's or PyTorch's."""
    if isinstance(kind, torch.dtype):
        return torch.full([16], value, dtype=torch.uint8).view(kind)
    return np.full(16, value, "u1").view(kind)


def bits(x):
    return bytes(x.view(torch.uint8).numpy() if torch.is_tensor(x) else x.view("u1"))


def test_scalars_of_another_kind_or_width_are_refused(move):
    for sent, received, names in [
        (torch.bfloat16, torch.float16, "bfloat16 .* float16"),
        (torch.float8_e4m3fn, torch.float8_e5m2, "float8_e4m3fn .* float8_e5m2"),
        (torch.float32, "f8", "float32 .* float64"),
        ("i4", torch.float32, "int32 .* float32"),
        ("i8", "i4", "int64 .* int32"),
        (">f4", "<f4", "big-endian float32 .* float32"),
        ("c8", "f8", "complex64 .* float64"),
        ("?", "i1", "bool .* int8"),
    ]:
        to = holding(received)
        with pytest.raises(pl.InvalidArgument, match=names):
            move(holding(sent, 1), to)
        assert bits(to) == bytes(16)


def test_what_has_no_other_type_matches(move):
    for sent, received in [
        (torch.float16, "f2"),
        ("c8", torch.complex64),
        ("?", torch.bool),
        ("i4", "u4"),
        (">i2", ">u2"),
        ("u1", torch.bfloat16),
        ("f4", torch.uint8),
        ("f4,i4", "f8"),
        ("S4", "f4"),
        (torch.float4_e2m1fn_x2, "f4"),
    ]:
        move(holding(sent, 1), to := holding(received))
        assert bits(to) == b"\1" * 16


def test_the_buffer_protocol_states_types(rt):
    a, to = rt.device(0), np.zeros(2, "f4")
    for right in (
        array.array("f", [1, 2]),
        (ctypes.c_float * 2)(),
        bytes(8),
        (ctypes.c_char * 8)(),
    ):
        a.write(to, right).get()
    for wrong in (array.array("i", [1, 2]), (ctypes.c_float.__ctype_be__ * 2)(), ctypes.c_double()):
        with pytest.raises(pl.InvalidArgument, match="holds float32 and the host's"):
            a.write(to, wrong)


def test_copies_with_the_host_compare_types(rt):
    a, x, wrong = rt.device(0), np.ones(2, "f4"), np.full(2, 7, "i4")
    for call in [
        lambda: a.write(a.wrap(x), wrong),
        lambda: a.write([(bytearray(1), b"1"), (x, wrong)]),
        lambda: a.read_into(x, wrong),
        lambda: a.read_into({"w": x[:1], "z": wrong[:1]}, np.zeros(2, "i4")),
        lambda: a.fill(x, np.float64(1)),
    ]:
        with pytest.raises(pl.InvalidArgument, match="float32"):
            call()
    a.sync()
    assert x.tolist() == [1, 1] and wrong.tolist() == [7, 7]
    a.fill(x, np.int32(0)).get()
    assert x.tolist() == [0, 0]


def test_views_keep_the_type_that_all_parts_have(rt):
    a, to = rt.device(0), rt.device(1).wrap(np.zeros(2, "i4"))
    floats = a.wrap([np.ones(2, "f4"), np.ones(0, "f8"), np.ones(2, "f4")])
    rt.keep("kept", floats.slice(0, 8))
    for view in (
        floats.slice(4, 8),
        floats.blocks(4, [3, 0]),
        floats.strided([2], [8], 4),
        pl.concat([floats.slice(0, 4), floats.slice(12, 4)]),
        pl.tensor(floats.slice(0, 8), [2], [4], 4).view,
        rt.open("kept"),
    ):
        with pytest.raises(pl.InvalidArgument, match="float32 .* int32"):
            rt.copy(view, to).get()
    rt.copy(a.wrap(floats.address(), 8, floats), to).get()


def test_concat_and_slice_keep_the_type_of_each_byte(rt):
    a, b = rt.device(0), rt.device(1)

    def joined(device, *parts):
        return pl.concat([device.wrap(np.ones(count, kind)) for count, kind in parts])

    mixed = joined(a, (2, "f4"), (2, "i4"))
    rt.copy(mixed, joined(b, (1, "f4"), (1, "f4"), (2, "u4"))).get()
    rt.copy(mixed, b.wrap({"x": np.ones(2, "f4"), "y": np.ones(8, "u1")})).get()
    rt.copy(mixed, joined(b, (1, "f4"), (12, "u1"))).get()
    rt.copy(mixed.slice(8, 8), b.wrap(np.ones(2, "i4"))).get()
    listed = a.wrap([np.ones(2, "f4"), np.ones(2, "i4")])
    for sent, to, where in [
        (mixed, joined(b, (3, "f4"), (1, "i4")), "int32 from byte 8"),
        (listed.slice(4, 8), b.wrap(np.ones(2, "f4")), "int32 from byte 4"),
        (listed.slice(0, 8), b.wrap(np.ones(2, "i4")), "float32 and"),
    ]:
        with pytest.raises(pl.InvalidArgument, match=where):
            rt.copy(sent, to).get()


def test_built_in_kernels_check_buffers_and_parts(rt):
    a, x = rt.device(0), np.ones(2, "f4")
    for wrong in (a.wrap(np.ones(2, "i4")), [np.ones(2, "i4")], torch.ones(4, dtype=torch.half)):
        with pytest.raises(pl.InvalidArgument, match="and the type is float32"):
            pl.Builtins(a).unary("negate", "f32", wrong, x)
    with pytest.raises(pl.InvalidArgument, match="holds float16, and the type is bfloat16"):
        pl.Builtins(a).cast("f32", "bf16", x, np.ones(2, "f2"))


def test_a_launch_compares_an_array_with_its_parameter(rt):
    a = rt.device(0)
    for kernel in a.compile(KERNELS, ["pointer", "span", "tensor"]):
        a.launch(kernel, pl.Shape(), np.ones(2, "f4")).get()
        wrapped = pl.tensor(a.wrap(np.ones(2, "i4")), [2], [4], 4)
        for wrong in (np.ones(2), np.ones(2, "i4"), pl.in_(torch.ones(2).int()), wrapped):
            with pytest.raises(pl.InvalidArgument, match="argument 1"):
                a.launch(kernel, pl.Shape(), wrong)


def test_lists_of_one_length_agree_part_by_part(move):
    source = [np.arange(4.0), np.arange(2.0)]
    with pytest.raises(pl.SizeMismatch, match="part 0"):
        move(source, [np.zeros(2), np.zeros(4)])
    with pytest.raises(pl.InvalidArgument, match="int64 in part 1"):
        move(source, [np.zeros(4), np.zeros(2, "i8")])
    move(source, flat := np.zeros(6))
    move(source, list(thirds := np.zeros((3, 2))))
    assert flat.tolist() == thirds.ravel().tolist() == [0, 1, 2, 3, 0, 1]


def test_dicts_are_matched_by_key(move):
    source = {"é": np.full(2, 1.0), "z": np.full(2, 2.0), "B": np.full(2, 3.0)}
    to = {key: np.zeros(2) for key in "zBé"}
    move(MappingProxyType(source), UserDict(to))
    assert all((to[key] == source[key]).all() for key in source)
    move(source, flat := np.zeros(6))
    assert flat[::2].tolist() == [3, 2, 1]
    for wrong, error, text in [
        ({**to, "more": np.zeros(1)}, pl.InvalidArgument, "only the receive has the key 'more'"),
        ({**to, "z": np.zeros(3)}, pl.SizeMismatch, "in 'z'"),
        ({**to, "z": np.zeros(2, "i8")}, pl.InvalidArgument, "int64 in 'z'"),
        (list(to.values()), pl.InvalidArgument, "only the send is a dict"),
    ]:
        with pytest.raises(error, match=text):
            move(source, wrong)


def test_a_dict_that_is_refused_names_the_key_and_takes_no_turn(rt):
    a, x = rt.device(0), np.zeros(1)
    for wrong, error in [
        (b"read-only", pl.InvalidArgument),
        (np.array([None]), pl.InvalidArgument),
        (rt.device(1).allocate(1), pl.InvalidArgument),
        (3, TypeError),
        ({"inner": x}, TypeError),
        ([x], TypeError),
    ]:
        with pytest.raises(error, match="in 'bad'"):
            a.receive(1, {"good": x, "bad": wrong})
    with pytest.raises(TypeError, match="the key 5"):
        a.receive(1, {5: x})
    a.send(1, {"good": np.ones(1)})
    a.receive(1, {"good": x}).get()
    assert x[0] == 1


def tied_model():
    layers = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))
    layers[1].weight = layers[0].weight
    return layers.state_dict()


@pytest.mark.parametrize("form", [dict, lambda weights: list(weights.values())])
def test_tied_weights_need_a_source_that_is_tied_alike(move, form):
    source, to = tied_model(), tied_model()
    with pytest.raises(pl.InvalidArgument, match="same memory"):
        move(form({key: value.clone() for key, value in source.items()}), form(to))
    assert not to["0.weight"].equal(source["0.weight"])
    move(form(source), form(to))
    assert all(to[key].equal(source[key]) for key in source)


def test_only_the_very_same_bytes_are_tied(move):
    x, y = np.arange(12.0).reshape(3, 4), np.zeros((3, 4))
    move([x.T, x.T], [y.T, y.T])
    assert (x == y).all()
    with pytest.raises(pl.InvalidArgument, match="twice"):
        move([x, x[1]], [y, y[1]])
