"""Compiling a function, and seeing which operators run."""

from collections import Counter

import torch
from torch._functorch import config
from torch.utils._python_dispatch import TorchDispatchMode

# This cache outlives the process, and its keys ignore an operator's backward formula.
config.enable_autograd_cache = False


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager", **options})


class Operators(TorchDispatchMode):
    """Counts the operators that run, by names such as "tilepipe.gemm"."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.counts[str(operator.overloadpacket)] += 1
        return operator(*arguments, **(keywords or {}))

    def products(self):
        """Ours and PyTorch's."""
        endings = ("mm", "mv", "dot", "matmul", "linear")
        return {name: count for name, count in self.counts.items() if name.endswith(endings)}
