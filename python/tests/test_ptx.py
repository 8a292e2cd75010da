"""PTX text from Python."""

import ctypes
import json
import struct

import numpy as np
import pytest
import torch

import tilepipe
from tilepipe import PtxKernel, TensorMap

pytestmark = pytest.mark.ptx


@pytest.fixture(autouse=True)
def hopper(simulator):
    tilepipe.use_simulator("ptx:sm90", sms=4)


def kernel_of(params, body, **options):
    """`body` starts on line 3."""
    head = ".version 8.7 .target sm_90 .address_size 64 .extern .shared .align 128 .b8 tile[];"
    registers = ".reg .b32 r<4>; .reg .b64 d<4>; .reg .pred p;"
    return PtxKernel(f"{head}\n.entry f({params}) {{ {registers}\n{body} }}", "f", **options)


def echo(size):
    """Its second param's bytes."""
    moves = "".join(f"ld.param.u8 r0, [x+{i}]; st.global.u8 [d0+{i}], r0;" for i in range(size))
    params = f".param .u64 out, .param .align 8 .b8 x[{size}]"
    kernel = kernel_of(params, f"ld.param.u64 d0, [out]; {moves}")

    def run(value):
        out = np.zeros(size, np.uint8)
        kernel.launch(1, 1, out, value)
        return out.tobytes()

    return run


def store(**options):
    """Each thread stores its x and'ed with `mask`, at a byte's offset."""
    return kernel_of(
        ".param .u64 out, .param .s64 offset, .param .u32 mask",
        "ld.param.u64 d0, [out]; ld.param.s64 d1, [offset]; add.s64 d0, d0, d1;\n"
        "mov.u32 r0, %tid.x; ld.param.u32 r1, [mask]; and.b32 r0, r0, r1; or.b32 r0, r0, 1;\n"
        "st.global.u8 [d0], r0;",
        **options,
    )


@pytest.mark.parametrize("ordinal", [None, pytest.param(0, marks=pytest.mark.gpu)])
def test_a_launch_has_three_dimensions_clusters_and_shared_memory(ordinal):
    names = "nctaid.y", "nctaid.z", "ntid.x", "ntid.z", "cluster_nctaid.y", "dynamic_smem_size"
    body = "".join(
        f"mov.u32 r0, %{name}; red.global.add.u32 [d0+{4 * i}], r0;" for i, name in enumerate(names)
    )
    kernel = kernel_of(".param .u64 out", f"ld.param.u64 d0, [out]; {body}", ordinal=ordinal)
    out = torch.zeros(6, dtype=torch.int32, device="cpu" if ordinal is None else "cuda")
    assert kernel.launch((1, 4, 3), (5, 1, 2), out, cluster=(1, 2), shared_bytes=60000) == []
    assert kernel.launch((1, 0), 1, out) == []
    assert (out / 120).tolist() == [4, 3, 5, 2, 2, 60000]
    assert (kernel.name, kernel.param_bytes) == ("f", (8,))


class Pair(ctypes.Structure):
    _fields_ = (("small", ctypes.c_int8), ("large", ctypes.c_float))


def test_values_become_their_params_bytes():
    eight = echo(8)
    for value, expected in [
        (-2, struct.pack("q", -2)),
        (2**64 - 1, b"\xff" * 8),
        (0.1, struct.pack("d", 0.1)),
        (None, bytes(8)),
        (b"abcdefgh", b"abcdefgh"),
        (Pair(3, 1.5), struct.pack("bf", 3, 1.5)),
        ((np.int8(3), np.float32(1.5)), struct.pack("bf", 3, 1.5)),
        ((ctypes.c_float(1.5), np.int8(3)), struct.pack("fb3x", 1.5, 3)),
    ]:
        assert eight(value) == expected
    assert echo(4)(0.1) == struct.pack("f", 0.1)
    assert echo(2)(np.float16(1)) == b"\x00\x3c"


def test_a_struct_holds_a_tensor_map_and_a_tensor():
    kernel = kernel_of(
        ".param .align 64 .b8 x[256]",
        """.shared .align 8 .b64 landed;
        mbarrier.init.shared.b64 [landed], 1; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 _, [landed], 32;
        mov.u64 d0, x; cvta.param.u64 d0, d0; add.u64 d0, d0, 64; ld.param.u32 r0, [x];
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [tile], [d0, {4, r0}], [landed];
        WAIT: mbarrier.try_wait.parity.shared.b64 p, [landed], 0; @!p bra WAIT;
        ld.param.u64 d1, [x+192]; cp.async.bulk.global.shared::cta.bulk_group [d1], [tile], 32;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
    )
    x, out = torch.arange(48.0).view(4, 12)[:, :7], torch.zeros(2, 4)
    kernel.launch(1, 1, (np.int32(1), TensorMap(x, [2, 4], fill_nan=True), out), shared_bytes=32)
    assert torch.equal(out[:, :3], x[1:3, 4:])
    assert out[:, 3].isnan().all()
    for tensor_map, words in [
        (TensorMap(x, [2, 3]), "argument 0: the box's rows are 12 bytes"),
        (TensorMap(x.T, [2, 4]), "argument 0: the last stride is 12"),
        (TensorMap(x, [4]), "they must have the same length"),
        (TensorMap(x, [2, 4], strides=[2**62, 1]), "less than 2"),
    ]:
        with pytest.raises(tilepipe.InvalidArgumentError, match=words):
            kernel.launch(1, 1, (np.int32(1), tensor_map, out))


@pytest.mark.parametrize("dtype", [torch.bool, torch.complex128, torch.float8_e4m3fnuz])
def test_a_tensor_may_have_any_type(dtype):
    out = torch.zeros(3, dtype=dtype)
    store().launch(1, 1, out, out.nbytes - 1, 0)
    assert out.view(torch.uint8).tolist() == [0] * (out.nbytes - 1) + [1]


def test_bad_arguments_are_named():
    kernel, out = store(), np.zeros(4)
    for arguments, words in [
        ((1, 1, out), r"has 1 arguments; f takes 3, of \[8, 8, 4\] bytes"),
        ((1, 1, out, 0, 2**32), "argument 2 is 4294967296; for its 4 bytes it must be from -2147"),
        ((1, 1, out, 0, out), "argument 2 has 8 bytes; that param of f has 4"),
        ((1, 1, out, "0", 0), "argument 1 has a str"),
        ((1, 1, out, (1, 2), 0), "argument 1 has a int"),
        ((1, 1, out.astype(">f8"), 0, 0), "argument 0 is >f8"),
        (((1, 1, 1, 1), 1, out, 0, 0), r"grid is \(1, 1, 1, 1\); it must be 1 to 3 integers"),
        ((1.0, 1, out, 0, 0), "grid is 1.0"),
        ((1, (1, 0), out, 0, 0), r"block is \(1, 0\)"),
        ((1, 2000, out, 0, 0), "block.x is 2000"),
    ]:
        with pytest.raises(tilepipe.InvalidArgumentError, match=words):
            kernel.launch(*arguments)
    with pytest.raises(tilepipe.InvalidArgumentError, match="line 4 of the PTX"):
        kernel_of("", "\nadd.u32 r0;")
    with pytest.raises(tilepipe.InvalidArgumentError, match="text has a zero byte on line 3"):
        kernel_of("", "\0")
    with pytest.raises(tilepipe.InvalidArgumentError, match="'race' is no kind of report"):
        tilepipe.use_simulator("ptx:sm90", suppress=["race"])
    with pytest.raises(tilepipe.InvalidArgumentError, match="loop_limit is 0"):
        tilepipe.use_simulator("ptx:sm90", loop_limit=0)
    with tilepipe.use_simulator(), pytest.raises(tilepipe.Error, match="needs a GPU or a ptx:"):
        store()


def test_a_warning_is_returned_and_an_error_raised():
    tilepipe.use_simulator("ptx:sm90", seed=7)
    kernel, out = store(), np.zeros(1, np.uint8)
    with pytest.raises(tilepipe.Error, match="global-race") as raised:
        kernel.launch(1, 64, out, 0, 32)
    error = raised.value.reports[0]
    assert (error.kind, error.level, error.kernel, error.seed) == ("global-race", "error", "f", 7)
    assert [(line.file, line.line) for line in error.lines] == [("the PTX", 5)] * 2
    assert out == 0

    (warning,) = kernel.launch(1, 64, out, 0, 0)
    assert str(warning).startswith("warning: global-race: ")
    assert out == 1
    tilepipe.use_simulator("ptx:sm90", suppress=["global-race"])
    assert store().launch(1, 64, out, 0, 32) == []


@pytest.mark.parametrize(
    ("part", "offset"),
    [(slice(16, 32), -1), (slice(16, 32), 16), (slice(19, 32), -1), (slice(16, 32, 2), 1)],
)
def test_a_store_outside_a_view_is_an_error_and_changes_nothing(part, offset):
    whole = torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(tilepipe.Error) as raised:
        store().launch(1, 1, whole[part], offset, 0)
    assert [report.kind for report in raised.value.reports] == ["out-of-bounds"]
    assert not whole.any()


def test_the_host_s_addresses_and_read_only_arrays_are_out_of_reach():
    out = np.zeros(4, np.uint8)
    with pytest.raises(tilepipe.Error, match="out-of-bounds"):
        store().launch(1, 1, out.ctypes.data, 0, 0)
    out.flags.writeable = False
    with pytest.raises(tilepipe.Error, match="changes byte 2 of argument 0, which is read-only"):
        store().launch(1, 1, out, 2, 0)
    assert not out.any()


def test_what_is_not_modelled_and_endless_loops_are_reported():
    tilepipe.use_simulator("ptx:sm90", loop_limit=10)
    with pytest.raises(tilepipe.UnimplementedError, match="pmevent") as raised:
        kernel_of("", "pmevent 1;").launch(1, 1)
    assert raised.value.reports[0].kind == "unsupported"
    countdown = "ld.param.u32 r0, [n]; L: sub.u32 r0, r0, 1; setp.ne.u32 p, r0, 0; @p bra L;"
    kernel = kernel_of(".param .u32 n", countdown)
    kernel.launch(1, 1, 11)
    with pytest.raises(tilepipe.Error, match="loop_limit"):
        kernel.launch(1, 1, 12)


def test_profiles_and_traces():
    tilepipe.use_simulator("ptx:sm90", profile=True, trace=True)
    store().launch(1, 1, np.zeros(1), 0, 0)
    (profile,) = tilepipe.take_profiles()
    assert (profile["kernel"], profile["warp_instructions"]) == ("f", 8)
    assert tilepipe.take_profiles() == []
    kernel_of("", "setp.lt.u32 p, %tid.x, 32; @p nanosleep.u32 9; bar.sync 0;").launch(1, 64)
    events = json.loads(tilepipe.take_trace())["traceEvents"]
    assert any("barrier" in event["name"] for event in events)
