"""The ctypes declarations against the C header and PyTorch's own DLPack, and the import."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilepipe
from tilepipe import _library as capi
from tilepipe._operators import TorchArrays

PROJECT = Path(__file__).parents[1]


def test_the_declarations_match_the_header():
    claims = [
        f"TILEPIPE_ABI_VERSION == {capi.ABI_VERSION}",
        f"TILEPIPE_GEMM_WORKSPACE_BYTES == {capi.GEMM_WORKSPACE_BYTES}",
        f"TILEPIPE_COLUMN_SUM_WORKSPACE_BYTES(9) == {capi.column_sum_workspace_bytes(9)}",
        f"TILEPIPE_LINEAR_WORKSPACE_BYTES(5, 9) == {capi.linear_workspace_bytes(5, 9)}",
    ]
    for struct in capi.Struct.__subclasses__():
        name = "tilepipe" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        claims.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        claims += [
            f"offsetof({name}, {m}) == {getattr(struct, m).offset}" for m, _ in struct._fields_
        ]
    for prefix, names in {
        "FORMAT": capi.FORMATS,
        "ACTIVATION": capi.ACTIVATIONS,
        "GATE": capi.GATES,
        "TAKE": capi.TAKEN,
        "GROUPS": capi.GROUP_LAYOUTS,
        "DETERMINISTIC": ("not_guaranteed", *capi.LEVELS[1:]),
    }.items():
        spelled = (str(name).upper().replace("-", "_") for name in names)
        claims += [f"TILEPIPE_{prefix}_{name} == {value}" for value, name in enumerate(spelled)]
    source = '#include "capi/tilepipe.h"\n'
    source += "".join(f'static_assert({claim}, "");\n' for claim in claims)
    ops = next(path for path in (PROJECT / "ops", PROJECT.parent / "ops") if path.exists())
    command = ["c++", "-fsyntax-only", "-I", ops, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_the_binding_can_set_every_member_of_its_structs():
    ops = next(path for path in (PROJECT / "ops", PROJECT.parent / "ops") if path.exists())
    header = re.sub("//.*", "", (ops / "capi/tilepipe.h").read_text())
    binding = (PROJECT / "binding/binding.cc").read_text()
    structs = re.findall(r"bool members\((\w+)& of, auto visit\) {(.*?)}", binding, re.DOTALL)
    assert len(structs) == 8
    for name, body in structs:
        declared = re.findall(
            r"(\w+);", re.search(rf"struct {name} {{(.*?)}}", header, re.DOTALL)[1]
        )
        assert sorted(re.findall(r"MEMBER\((\w+)\)", body)) == sorted(declared[1:]), name


@pytest.mark.parametrize("dtype", capi.DL_TYPES)
def test_tensors_are_described_as_pytorch_exports_them(dtype):
    tensor = torch.empty(6, 8, dtype=getattr(torch, dtype))[1:, ::2].T
    capsule = torch.to_dlpack(tensor)
    open_capsule = ctypes.PYFUNCTYPE(
        ctypes.POINTER(capi.DLTensor), ctypes.py_object, ctypes.c_char_p
    )(("PyCapsule_GetPointer", ctypes.pythonapi))

    def facts(t):
        place = t.data + t.byte_offset, t.device_type, t.device_id
        return place, t.code, t.bits, t.lanes, t.shape[: t.ndim], t.strides[: t.ndim]

    assert facts(TorchArrays().describe(tensor)) == facts(open_capsule(capsule, b"dltensor")[0])


def test_the_package_has_the_library_s_version():
    assert f'version = "{tilepipe.__version__}"' in (PROJECT / "pyproject.toml").read_text()


def run_without_torch(program, **environment):
    command = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None\n{program}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_it_works_without_pytorch():
    result = run_without_torch(
        "import numpy, tilepipe\n"
        "tilepipe.use_simulator()\n"
        "print(tilepipe.column_sum(numpy.ones((3, 2), 'f')))\n"
        "tilepipe.Fp8Linear"
    )
    assert result.stdout == "[3. 3.]\n"
    assert "Fp8Linear needs PyTorch" in result.stderr


def test_a_missing_library_is_explained(tmp_path):
    result = run_without_torch("import tilepipe", TILEPIPE_LIBRARY=str(tmp_path / "none.so"))
    assert "ImportError: tilepipe cannot load its library" in result.stderr
