"""`Holder`: how a module prepares, moves, copies, saves and loads one frozen weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _layer_state as layer_state
from . import _saving as saving
from ._devices import simulator
from ._dispatch import flatten
from ._errors import Error
from ._layer_state import Stored
from ._prepared import prepare
from ._tensors import format_of, parts_of
from ._types import Format

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def can_run(device: torch.device) -> bool:
    if device.type != "cpu":
        return device.type == "cuda"
    try:
        simulator()
    except Error:
        return False
    return True


def with_parts(weight: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    parts: dict[str, Any] = {name: change(part) for name, part in parts_of(weight).items()}
    return replace(weight, **parts)


def keeping_type(fn: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
    """What a module's `_apply` would make of it, but never in another type."""
    bits = part.detach().view(_INTEGERS[part.itemsize])
    result = fn(bits)
    return result.view(part.dtype) if result.dtype == bits.dtype else part


class Holder(nn.Module):
    """A subclass registers `bias`, calls `_hold`, and then gives `_operand` to its op."""

    bias: nn.Parameter | None
    # These are also for a layer that was pickled without them.
    power_of_two_scales = False
    _suffixes: tuple[str, ...] | None = None  # Of the state's tensors, if not tilepipe's own.

    @property
    def stored(self) -> Stored:
        """The weight as it is saved. It is on the CPU if the device has a reordered form."""
        stored: Stored = getattr(self._operand, "stored", self._operand)
        return stored

    @property
    def format(self) -> Format:
        return format_of(self.stored)

    def _hold(self, stored: Stored, like: Tensor, is_blank: bool = False) -> None:
        """`like` is empty, and has the layer's device and the type of a plain weight."""
        self._operand = self._place(stored.to(like.device), is_blank)
        self._like = like

    def _place(self, stored: Stored, is_blank: bool) -> Any:
        operand = prepare(stored) if can_run(stored.device) and not is_blank else stored
        # Only so that PyTorch and Transformers count the memory.
        self._buffers.clear()
        for i, part in enumerate(flatten(operand)[0]):
            self.register_buffer(f"_part{i}", part, persistent=False)
        return operand

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`half()` and `to(dtype)` convert the bias alone."""
        like = fn(self._like)
        if self._like.is_meta and not like.is_meta:  # Only `to_empty` gets this far.
            self._hold(with_parts(self.stored, partial(keeping_type, fn)), like, is_blank=True)
        elif like.device != self._like.device:
            self._hold(self.stored, like)
        else:
            self._like = like
            for part in self.buffers(recurse=False):
                keeping_type(fn, part)  # `share_memory` works in place.
        parts = list(self.buffers(recurse=False))
        return super()._apply(  # type: ignore[no-untyped-call]
            lambda tensor: tensor if any(tensor is part for part in parts) else fn(tensor), recurse
        )

    def __getstate__(self) -> dict[str, Any]:
        """A prepared weight is for one device and one release."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_operand": self.stored, "_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self.stored, self._like)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        saving.amend_config(self, may_rename=True)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not (keep_vars and prefix + "weight" in destination):
            destination.update(layer_state.encoded(self.stored, prefix + "weight", self._suffixes))

    @property
    def _tied_weights_keys(self) -> None:
        """`save_pretrained` asks every module for this, even if it is given the state."""
        saving.amend_config(self, may_rename=False)

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        name = prefix + "weight"
        given = {key: state_dict[key] for key in layer_state.keys_for(name) if key in state_dict}
        stored = None
        if given:
            stored = layer_state.decoded(given, name, self.stored, self.power_of_two_scales)
        else:
            missing_keys.extend(layer_state.encoded(self.stored, name, self._suffixes))
        rest = {key: value for key, value in state_dict.items() if key not in given}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if stored is None:
            return
        like = self._like
        if not local_metadata.get("assign_to_params_buffers"):
            stored = with_parts(stored, torch.clone)
        elif self.bias is not None and prefix + "bias" in rest:
            like = self.bias.detach().new_empty(0)
        elif like.is_meta:
            like = like.new_empty(0, device=stored.device)
        self._hold(stored, like)
