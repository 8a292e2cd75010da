"""tilepipe's ops for PyTorch and NumPy.

    layer = tilepipe.Fp8Linear.from_linear(linear.cuda())
    y = tilepipe.gemm(x, tilepipe.quantize(weight, "mxfp4"), bias=bias, activation="gelu")

CUDA tensors run on their GPU. CPU tensors and NumPy arrays run on the simulator, and only after
`use_simulator`. PyTorch is optional; where it is installed, this import also registers the
operators `torch.ops.tilepipe.*`.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ._checkpoint import Checkpoint, WeightInfo
from ._devices import (
    check_faults,
    device_name,
    set_deterministic_mode,
    take_profiles,
    take_trace,
    use_deterministic_mode,
    use_simulator,
)
from ._dispatch import Prepared
from ._errors import Error, InvalidArgumentError, UnimplementedError
from ._experts import expert_layer
from ._library import library
from ._ops import (
    column_sum,
    compress,
    decompress,
    dequantize,
    prune,
    quantize,
    scatter_add,
)
from ._options import CustomStep, GemmOptions
from ._prepared import prepare
from ._product import explain, gemm, gemm_to_fp8, precompile, tune
from ._ptx import PtxKernel, TensorMap
from ._reports import Report, ReportLine
from ._triton import run_triton
from ._types import Groups, Quantized, Sparse

__version__: str = library.tilepipe_version().decode()

__all__ = [
    "Checkpoint",
    "CustomStep",
    "Error",
    "GemmOptions",
    "Groups",
    "InvalidArgumentError",
    "Prepared",
    "PtxKernel",
    "Quantized",
    "Report",
    "ReportLine",
    "Sparse",
    "TensorMap",
    "UnimplementedError",
    "WeightInfo",
    "check_faults",
    "column_sum",
    "compress",
    "decompress",
    "dequantize",
    "device_name",
    "expert_layer",
    "explain",
    "gemm",
    "gemm_to_fp8",
    "precompile",
    "prepare",
    "prune",
    "quantize",
    "run_triton",
    "scatter_add",
    "set_deterministic_mode",
    "take_profiles",
    "take_trace",
    "tune",
    "use_deterministic_mode",
    "use_simulator",
]

if TYPE_CHECKING or find_spec("torch") is not None:
    from ._experts_module import Experts
    from ._frozen import linear
    from ._linear import Fp8Linear, Linear
    from ._models import load_model, quantize_model
    from ._training import Fp8TrainingLinear

    __all__ += ["Experts", "Fp8Linear", "Fp8TrainingLinear", "Linear"]
    __all__ += ["linear", "load_model", "quantize_model"]
else:

    def __getattr__(name: str) -> object:
        layers = ("Experts", "Fp8Linear", "Fp8TrainingLinear", "Linear")
        if name in (*layers, "linear", "load_model", "quantize_model"):
            raise AttributeError(f"tilepipe.{name} needs PyTorch, which is not installed")
        raise AttributeError(f"module 'tilepipe' has no attribute {name!r}")
