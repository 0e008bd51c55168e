"""Content hashes of user code and of the objects that it references.

`hash_object` traverses an object graph and hashes one (path, description) pair for each node. It
follows user code transitively, but an installed library only within the defining module. Comments,
docstrings and formatting do not count. Paths and descriptions are part of stored keys.
"""

import ast
import copyreg
import dis
import hashlib
import io
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path, PurePath
from types import CodeType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from robvib.utils.custom_code import is_custom_class, is_custom_file
from robvib.utils.files import hash_values

_DEFINITION_NODES = (ast.FunctionDef, ast.ClassDef)
# Skipped: these functions reference the whole class body, with its line number and its caches.
_ANNOTATION_FUNCTIONS = ("__annotate__", "__annotate_func__")
SCALAR_TYPES = int | float | str | bytes | np.generic | torch.dtype | None
MAX_DEPTH = 12
# Private class attributes that Python and pydantic derive from the class body.
_DERIVED_PREFIXES = ("__", "_abc_")
# These do not affect a result, or `external_inputs` tracks what is read from them.
_STATELESS_TYPES = (ModuleType, type(os.environ), type(threading.Lock()), type(threading.RLock()))
_MemoizedFunction = type(lru_cache(len))


def list_packages(cls: type) -> frozenset[str]:
    """Return the top-level packages that define `cls` and its bases, omitting built-in classes."""
    custom_classes = filter(is_custom_class, cls.__mro__)
    return frozenset(base.__module__.partition(".")[0] for base in custom_classes)


def is_component_code(filename: str | None, module: str, packages: frozenset[str]) -> bool:
    """Whether `filename` is a user's source file, or `module` is in a plug-in's `packages`."""
    is_installed = "-packages" in (filename or "")
    return is_custom_file(filename) and (not is_installed or module.partition(".")[0] in packages)


def hash_code(code: CodeType) -> str:
    """Hash the source of the outermost function or class that contains `code`."""
    # Without a source file or a named definition, as in a notebook or a lambda, hash the bytecode.
    with suppress(OSError, SyntaxError, KeyError):
        source = Path(code.co_filename).read_bytes()
        # The file may have been edited since it was imported.
        if _describe_bytecode(code) in _compile_bytecodes(source):
            return _hash_definitions(source)[code.co_qualname.split(".")[0]]
    constants = [(hash_code if type(c) is CodeType else hash_object)(c) for c in code.co_consts]
    return hash_values(code.co_code.hex(), code.co_names, constants)


def _describe_bytecode(code: CodeType) -> tuple:
    constants = (_describe_bytecode(c) if type(c) is CodeType else c for c in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, *constants


@lru_cache(maxsize=64)
def _compile_bytecodes(source: bytes) -> set[tuple]:
    codes = [compile(source, "<hash>", "exec", dont_inherit=True)]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
    return set(map(_describe_bytecode, codes))


@lru_cache(maxsize=64)
def _hash_definitions(source: bytes) -> dict[str, str]:
    tree, hashes = ast.parse(source), dict[str, str]()
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITION_NODES):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITION_NODES):
            hashes[node.name] = hash_values(hashes.get(node.name), ast.unparse(node))
    return hashes


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@dataclass
class Inspection:
    """The state of one traversal of an object graph, and its result."""

    # Installed packages that are traversed like user code.
    packages: frozenset[str] = frozenset()
    # Each object's first path. The references keep the objects alive, so that no id is reused.
    visited: dict[int, tuple[str, Any]] = field(default_factory=dict)
    # Types such as a socket or an open file, whose instances have state outside of Python.
    opaque_types: set[str] = field(default_factory=set)
    memoized_functions: list[Any] = field(default_factory=list)
    content_hash: str = ""


def hash_object(value: Any) -> str:
    """Hash `value` with its elements, attributes, and the user code and globals that it uses."""
    return _inspect_object(value, frozenset()).content_hash


def inspect_component(component: Any) -> Inspection:
    """Traverse a defense's, attack's or metric's class and attributes, except derived ones."""
    derived = getattr(component, "derived_attributes", ())
    attributes = {name: value for name, value in vars(component).items() if name not in derived}
    return _inspect_object([type(component), attributes], list_packages(type(component)))


def _inspect_object(value: Any, packages: frozenset[str]) -> Inspection:
    inspection = Inspection(packages)
    inspection.content_hash = hash_values(sorted(_describe_nodes(value, "", inspection)))
    return inspection


def _describe_nodes(
    value: Any, path: str, inspection: Inspection, depth: int = 0, in_library: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield (path, description) for `value` and its descendants, depth first."""
    if isinstance(value, torch.Tensor):
        raw_bytes = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        yield path, f"{value.dtype}{value.shape}{hashlib.sha256(raw_bytes.data).hexdigest()}"
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield path, f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, SCALAR_TYPES | PurePath):
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, hash_values(sorted(map(hash_object, value)))
    elif id(value) in inspection.visited:
        yield path, f"same as {inspection.visited[id(value)][0]}"
    else:
        if depth >= MAX_DEPTH:
            if not in_library:
                inspection.opaque_types.add(f"deeply nested {type(value).__qualname__}")
            return
        inspection.visited[id(value)] = path, value
        yield path, str(getattr(value, "__qualname__", type(value).__qualname__))
        # A function without a file, as `dataclass` generates, belongs to its parent node.
        is_generated = isinstance(value, FunctionType) and value.__code__.co_filename[:1] == "<"
        if isinstance(value, type | FunctionType | _MemoizedFunction) and not is_generated:
            in_library = not _is_component_definition(value, inspection.packages)
        for name, child in _get_children(value, inspection, in_library).items():
            # Submodules and user functions nest finitely, so they reset the depth.
            is_user_function = isinstance(child, FunctionType) and not in_library
            child_depth = 0 if isinstance(child, torch.nn.Module) or is_user_function else depth + 1
            yield from _describe_nodes(child, f"{path}/{name}", inspection, child_depth, in_library)


def _is_component_definition(definition: Any, packages: frozenset[str]) -> bool:
    module = str(definition.__module__)
    if isinstance(definition, FunctionType):
        return is_component_code(definition.__code__.co_filename, module, packages)
    filename = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or is_component_code(filename, module, packages)


def _get_children(value: Any, inspection: Inspection, in_library: bool) -> dict[Any, Any]:
    if isinstance(value, dict):
        # PyTorch keys hooks by a process-wide counter, so those keys are not hashed.
        items = {k if isinstance(k, str) else n: v for n, (k, v) in enumerate(value.items())}
        is_hook_table = isinstance(value, OrderedDict) and all(map(callable, value.values()))
        keys = [k for k in value if not (isinstance(k, str) or is_hook_table)]
        return items | ({-1: keys} if keys else {})
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType | classmethod | staticmethod):
        return {"function": value.__func__, "self": getattr(value, "__self__", None)}
    if isinstance(value, property):
        return {"function": value.fget}
    if isinstance(value, cached_property):
        return {"function": value.func}
    if isinstance(value, _MemoizedFunction):
        inspection.memoized_functions += [] if in_library else [value]
        return {"function": value.__wrapped__}
    if isinstance(value, FunctionType):
        return _get_function_children(value, inspection.packages, in_library)
    if isinstance(value, type):
        hidden_prefixes = "_" if in_library else _DERIVED_PREFIXES
        return {
            f"{cls.__name__}.{name}": member
            for cls in filter(is_custom_class, reversed(value.__mro__))
            for name, member in vars(cls).items()
            if name not in _ANNOTATION_FUNCTIONS
            and (callable(member) or not name.startswith(hidden_prefixes))
            and not name.startswith("__pydantic")
        }
    if isinstance(value, _STATELESS_TYPES) or type(value).__module__ == "logging":
        return {}
    if isinstance(value, io.IOBase) and (value.closed or not value.readable()):
        return {}
    try:
        return {"class": type(value), "attributes": _get_object_state(value)}
    except TypeError:
        if not in_library and not _is_descriptor(value):
            inspection.opaque_types.add(type(value).__qualname__)
        return {}


def _get_object_state(value: Any) -> Any:
    """Raise TypeError if a native base class hides its state, even from `copy` and `pickle`."""
    if all("__firstlineno__" in vars(cls) for cls in type(value).__mro__[:-1]):
        return object.__getstate__(value)
    if reducer := copyreg.dispatch_table.get(type(value)):
        return reducer(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception as error:  # Each native library raises a different exception type.
        raise TypeError(f"{type(value).__qualname__} has no visible state") from error
    if isinstance(reduced, str):
        return reduced
    return [list(item) if isinstance(item, Iterator) else item for item in reduced[1:]]


def _is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _get_function_children(
    function: FunctionType, packages: frozenset[str], in_library: bool
) -> dict[str, Any]:
    children = {"wrapped": getattr(function, "__wrapped__", None)}
    code = function.__code__
    if not is_custom_file(code.co_filename):
        return children
    children |= {"code": hash_code(code), "defaults": function.__defaults__}
    children |= {"keyword defaults": function.__kwdefaults__, "attributes": vars(function)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # A variable that was never assigned.
            children[name] = cell.cell_contents
    names = sorted(_collect_names(code))
    scope = children | function.__globals__
    referenced = {name: _resolve_lazy_import(scope.get(name)) for name in names}
    if in_library:
        # References to other modules would lead through the whole library.
        module = function.__module__
        return children | {k: v for k, v in referenced.items() if _is_module_local(v, module)}
    referenced |= dict(_import_local_modules(code, function.__globals__, packages))
    for name, value in referenced.items():
        children[name] = value
        children |= dict(_list_module_attributes(name, value, names, packages))
    return children


def _list_module_attributes(
    path: str, module: Any, names: list[str], packages: frozenset[str]
) -> Iterator[tuple[str, Any]]:
    """Yield (path, value) for those of `names` that a user module or its submodules define."""
    if module is sys and "argv" in names:
        yield f"{path}.argv", sys.argv
    if not isinstance(module, ModuleType):
        return
    # A namespace package has no file.
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__", [])), None)
    if is_component_code(location, module.__name__, packages):
        for name in (name for name in names if name in vars(module)):
            value = _resolve_lazy_import(vars(module)[name])
            remaining = [other for other in names if other != name]
            yield f"{path}.{name}", value
            yield from _list_module_attributes(f"{path}.{name}", value, remaining, packages)


def _import_local_modules(
    code: CodeType, namespace: dict[str, Any], packages: frozenset[str]
) -> Iterator[tuple[str, ModuleType]]:
    """Import and yield the user modules that `import` statements inside `code` name."""
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (operand.argval for operand in instructions[index - 2 : index])
            name = instruction.argval
            # The statement may be optional; if it is not, it raises the error when it runs.
            with suppress(ImportError):
                if level or _is_component_package(name.partition(".")[0], packages):
                    yield f"import {name}", __import__(name, namespace, None, members, level)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _import_local_modules(constant, namespace, packages)


def _is_component_package(name: str, packages: frozenset[str]) -> bool:
    spec = None if name == "__main__" else find_spec(name)
    if spec is None:
        return False
    locations = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
    return any(is_component_code(location, name, packages) for location in locations)


def _resolve_lazy_import(value: Any) -> Any:
    """Return the target of a lazy import, so that its first use does not change the hash."""
    # A failed import raises its error again when the user code reaches it.
    with suppress(ImportError):
        return value.resolve() if isinstance(value, LazyImportType) else value
    return None


def _is_module_local(value: Any, module: str) -> bool:
    return isinstance(value, SCALAR_TYPES) or getattr(value, "__module__", None) == module


def _collect_names(code: CodeType) -> set[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code))
