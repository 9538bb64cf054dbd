"""Finds what training has changed in a model and the objects around it, for a checkpoint.

A resumed run builds the model again from its seed, so a checkpoint can leave out what is still as it was built.
"""

import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from hptune.training.state_values import InPlace, Packed, digest, pack_tensor, restores_in_place, try_pack, unpack

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
_LIBRARIES = sys.stdlib_module_names | {
    *("hptune", "torch", "transformers", "tokenizers", "sentence_transformers", "peft"),
    *("numpy", "pandas", "pyarrow", "datasets", "wandb"),
}
"""Their configs, tokenizers, tables and loggers are large, and hold no state of a run. Their modules are searched."""


@dataclass(frozen=True)
class _Slot:
    """A parameter, a buffer, an attribute or a container's item."""

    value: Any
    packed: Packed | None
    """None for a value that a checkpoint cannot hold."""
    assign: Callable[[Any], object] | None
    owner: str | None = None
    """For a plain attribute, the name of the object that has it."""
    is_copy: bool = False
    """Whether `value` came from a getter, so that writing into it would restore nothing."""
    is_label: bool = False
    """Whether `packed` only names the value, which shows a change but cannot restore it."""


class _Inventory:
    """Every slot that can be reached from a module and some other objects, by dotted name."""

    def __init__(self, module: nn.Module, others: Mapping[str, Any], in_place: InPlace) -> None:
        self.slots: dict[str, _Slot] = {}
        self.owners: dict[str, Any] = {}
        self._in_place, self._seen = in_place, set[int]()
        self._add_module("", module)
        for name, value in others.items():
            self._add(name, value, None)

    def can_restore(self, name: str, packed: Packed | None, owner: str | None) -> bool:
        if packed is None:
            return False
        if slot := self.slots.get(name):
            # An item of a tuple cannot be replaced.
            return slot.assign is not None or restores_in_place(packed) or _same(slot.packed, packed)
        return owner in self.owners

    def _is_first_visit(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new

    def _add_module(self, prefix: str, root: nn.Module) -> None:
        modules = {name: module for name, module in root.named_modules(prefix=prefix) if self._is_first_visit(module)}
        # Registered tensors come first, so that they have torch's names whatever else refers to them.
        for name, module in modules.items():
            for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if self._is_first_visit(tensor):
                    packed = pack_tensor(tensor, self._in_place(tensor))
                    self.slots[f"{name}.{key}".lstrip(".")] = _Slot(tensor, packed, partial(setattr, module, key))
        for name, module in modules.items():
            self._add_attributes(name, module)
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                self._add_copy(f"{name}.get_extra_state()", module.get_extra_state(), module.set_extra_state)

    def _add_attributes(self, name: str, owner: Any) -> None:
        self.owners[name] = owner
        # These libraries fill private caches on first use, and break if only a part of one is restored.
        has_caches = _package(owner) in ("transformers", "sentence_transformers", "peft", "hptune")
        for key, value in vars(owner).items():
            if key not in _MODULE_INTERNALS and not (has_caches and key.startswith("_")):
                self._add(f"{name}.{key}", value, partial(setattr, owner, key), name)

    def _add_copy(self, name: str, state: Any, assign: Callable[[Any], object]) -> None:
        state = pytree.tree_map_only(Tensor, Tensor.detach, state)
        self.slots[name] = _Slot(None, try_pack(state, lambda _: False), assign, is_copy=True)

    def _add(self, name: str, value: Any, assign: Callable[[Any], object] | None, owner: str | None = None) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, nn.Module):
            self._add_module(name, value)
            return
        if isinstance(value, Enum | FunctionType | BuiltinFunctionType):
            label = value.name if isinstance(value, Enum) else value.__qualname__
            self.slots[name] = _Slot(value, ("scalar", label), assign, is_label=True)
            return
        packed = pack_tensor(value, True) if isinstance(value, nn.Parameter) else try_pack(value, self._in_place)
        if packed is None or isinstance(value, Tensor | np.ndarray | list | dict | set | deque):
            self._seen.add(id(value))
        if packed is None:
            self._add_contents(name, value)
        else:
            self.slots[name] = _Slot(value, packed, assign, owner)

    def _add_contents(self, name: str, value: Any) -> None:
        if isinstance(value, dict):
            for position, (key, item) in enumerate(value.items()):
                label = repr(key) if isinstance(key, str | int) else f"#{position}"
                self._add(f"{name}[{label}]", item, partial(operator.setitem, value, key))
        elif isinstance(value, list | deque | tuple):
            for position, item in enumerate(value):
                assign = None if isinstance(value, tuple) else partial(operator.setitem, value, position)
                self._add(f"{name}[{position}]", item, assign)
        elif isinstance(value, partial):
            self._add(name, value.func, None)
        elif isinstance(value, MethodType):
            self._add(name, value.__self__, None)
        elif accessors := _state_accessors(value):
            self._add_copy(name, accessors[0](), accessors[1])
        elif isinstance(value, SimpleNamespace) or (hasattr(value, "__dict__") and _package(value) not in _LIBRARIES):
            self._add_attributes(name, value)


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _same(first: Packed | None, second: Packed) -> bool:
    return first is not None and digest(first) == digest(second)


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return value.state_dict, value.load_state_dict
    return None


class ModelState:
    """Made before the first step. `others` are the objects outside the module that may keep state."""

    def __init__(
        self, module: nn.Module, others: Mapping[str, Any], trained: Mapping[str, nn.Parameter], device: torch.device
    ) -> None:
        self._module, self._others, self._device = module, others, device
        self._trained = set(trained)
        self._built_objects: dict[int, Any] = {}
        slots = _Inventory(module, others, self._remember).slots
        untrained = {name: slot.packed for name, slot in slots.items() if name not in self._trained}
        self._built_digests = {name: digest(packed) for name, packed in untrained.items() if packed}
        self._frozen = [name for name in self._built_digests if isinstance(slots[name].value, nn.Parameter)]

    def _remember(self, value: Any) -> bool:
        # Holding the object keeps its id from being used again.
        self._built_objects[id(value)] = value
        return True

    def _inventory(self) -> _Inventory:
        return _Inventory(self._module, self._others, lambda value: id(value) in self._built_objects)

    def _changes(self, slots: Mapping[str, _Slot]) -> dict[str, Packed | None]:
        built = self._built_digests
        others = {name: slot.packed for name, slot in slots.items() if name not in self._trained}
        return {name: packed for name, packed in others.items() if packed is None or digest(packed) != built.get(name)}

    def save(self) -> dict[str, Any]:
        """The checkpoint's entries."""
        slots, persistent = self._inventory().slots, self._module.state_dict().keys()
        buffers = [name for name, _ in self._module.named_buffers() if name in persistent]
        changes = self._changes(slots) | {name: slots[name].packed for name in (*sorted(self._trained), *buffers)}
        return {
            "changes": changes,
            "owners": {name: slots[name].owner for name in changes},
            "labels": [name for name in changes if slots[name].is_label],
            "removed": [name for name in self._built_digests if name not in slots],
            "frozen": {name: self._built_digests[name] for name in self._frozen if name not in changes},
        }

    def built_differently(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """The frozen weights that the checkpoint left out, and that have other values in this build."""
        return [name for name, saved in checkpoint.get("frozen", {}).items() if self._built_digests.get(name) != saved]

    def unrestorable(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """The state that would be wrong after loading the checkpoint into the model as it is now."""
        inventory, saved, owners = self._inventory(), _saved_changes(checkpoint), checkpoint.get("owners", {})
        names = [name for name in self._changes(inventory.slots) if name not in saved]
        for name in checkpoint.get("labels", ()):
            if name not in inventory.slots or not _same(inventory.slots[name].packed, checkpoint["changes"][name]):
                names.append(name)
        names += [name for name in checkpoint.get("removed", ()) if name in inventory.slots]
        names += [name for name, packed in saved.items() if not inventory.can_restore(name, packed, owners.get(name))]
        return names

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        inventory, owners = self._inventory(), checkpoint.get("owners", {})
        for name, packed in _saved_changes(checkpoint).items():
            if packed is None or name in checkpoint.get("labels", ()):
                continue
            if slot := inventory.slots.get(name):
                value = unpack(packed, slot.value, self._device)
                if slot.assign and (slot.is_copy or value is not slot.value):
                    slot.assign(value)
            elif (owner := owners.get(name)) in inventory.owners:
                setattr(inventory.owners[owner], name.removeprefix(f"{owner}."), unpack(packed, None, self._device))


def _saved_changes(checkpoint: Mapping[str, Any]) -> Mapping[str, Packed | None]:
    if "changes" in checkpoint:
        return checkpoint["changes"]
    return {name: ("tensor", tensor, True, False, None) for name, tensor in checkpoint["weights"].items()}
