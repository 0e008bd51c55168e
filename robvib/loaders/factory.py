"""Loads users' objects from `file.py:name` or `package.module:name`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from robvib.loaders.function import is_batch_function
from robvib.utils.errors import RobvibError, build_unknown_name_error, format_error
from robvib.utils.files import hash_values
from robvib.utils.seeding import fork_seeded_rng


def call_factory(spec: str) -> Any:
    """Return the result of the factory that `spec` names, or the model that it names."""
    with _resolve_spec(spec) as factory:
        is_model = isinstance(factory, nn.Module) or is_batch_function(factory)
        model = factory if is_model else factory()
        return model.module() if isinstance(model, torch.export.ExportedProgram) else model


def load_object(spec: str) -> Any:
    """Return the object that `spec` names, without calling it."""
    with _resolve_spec(spec) as value:
        return value


@contextmanager
def _resolve_spec(spec: str) -> Iterator[Any]:
    """Yield the object. Errors in the `with` body are also reported as load errors of `spec`."""
    source, _, name = spec.rpartition(":")
    path = Path(source).expanduser()
    is_file = path.suffix == ".py"
    if is_file and not path.is_file():
        raise RobvibError(f"no file {source}")
    try:
        # Seeded, so that randomly initialized weights are the same in every run.
        with (
            _prepend_import_path(path.resolve().parent if is_file else Path.cwd()),
            fork_seeded_rng("factory"),
        ):
            module = _execute_file(path) if is_file else import_module(source)
            if not hasattr(module, name):
                public_names = [key for key in vars(module) if key[0] != "_"]
                raise build_unknown_name_error("name", name, public_names)
            yield getattr(module, name)
    except (Exception, SystemExit) as error:
        raise RobvibError(f"cannot load {spec}: {format_error(error)}") from error


@contextmanager
def _prepend_import_path(directory: Path) -> Iterator[None]:
    sys.path.insert(0, str(directory))
    try:
        yield
    finally:
        sys.path.remove(str(directory))
        # Lazy imports of sibling files run later. As the last entry, it shadows no library.
        if str(directory) not in sys.path:
            sys.path.append(str(directory))


def _execute_file(path: Path) -> ModuleType:
    """Compile from source: cached bytecode would hide an edit made within the same second."""
    module = ModuleType(f"robvib_user_{hash_values(str(path.resolve()))}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    return module
