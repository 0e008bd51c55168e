"""Tracks the files and environment variables that user code reads while it runs.

A stored result of such code is valid only while they are unchanged. Values that the code read
earlier, as at import time, are part of its hash (`code_hash`).

While `track_inputs` is active, an audit hook (PEP 578) reports opened files, directory listings,
subprocesses and sockets. `sys.monitoring` (PEP 669) reports what raises no audit event: reads of
`os.environ`, `os.stat` and calls into native code. The call stack shows whether an event belongs
to user code or to robvib itself.
"""

import logging
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from robvib.cache.code_hash import inspect_component, is_component_code, list_packages
from robvib.utils.custom_code import is_custom_file
from robvib.utils.files import hash_file, hash_values

log = logging.getLogger("robvib")
# For each input, as "file:PATH" or "variable:NAME", a hash of its state.
InputStates = dict[str, str]

# Python reserves the identifiers 0, 1, 2 and 5 for debuggers, coverage, profilers and optimizers.
_MONITORING_ID = 4
_UNTRACKABLE_EVENTS = (
    *("subprocess.", "_posixsubprocess.", "os.system", "os.exec", "os.posix_spawn", "os.fork"),
    *("socket.", "sqlite3.", "ctypes.dl", "ctypes.call_function", "builtins.input"),
)
# These raise no audit event.
_STAT_FUNCTIONS = (os.stat, os.lstat, os.access)
# Their native code computes on its arguments. Their readers open files through Python, or take
# the path as their first argument.
_TRACKABLE_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchvision", "numpy", "scipy", "sklearn", "pandas", "PIL", "pydantic_core", "yaml")
}
# Reads in these modules are attributed to the caller, as in `load_dataset` and `Defense.load`.
_READER_MODULES = (
    *("robvib.data", "robvib.defenses.base", "robvib.defenses.checkpoint"),
    *("robvib.cache.trained_models", "robvib.utils.tensorfile", "robvib.utils.files"),
)
_UNTRACKABLE = "untrackable"
# Py_TPFLAGS_HEAPTYPE: the class was created at run time, unlike Python's built-in types.
_HEAP_TYPE = 1 << 9


def _read_file_state(path: str) -> str:
    mode = Path(path).stat().st_mode
    if stat.S_ISREG(mode):
        return hash_file(Path(path))
    return "directory" if stat.S_ISDIR(mode) or path == os.devnull else _UNTRACKABLE


_STATE_READERS: dict[str, Callable[[str], str]] = {
    "file": _read_file_state,
    "listing": lambda path: hash_values(sorted(entry.name for entry in Path(path).iterdir())),
    "variable": lambda name: hash_values(os.environ.get(name)),
    "variable names": lambda _: hash_values(sorted(os.environ)),
    "working directory": lambda _: hash_values(str(Path.cwd())),
}


def _read_state(key: str) -> str:
    input_type, _, name = key.partition(":")
    try:
        return _STATE_READERS[input_type](name)
    except (OSError, ValueError) as error:
        # The code that reads the input gets the same error, so the error is the input's state.
        return type(error).__name__


def has_unchanged_inputs(states: Mapping[str, str] | None) -> bool:
    """Whether each input is still in its stored state. None means untrackable, and gives False."""
    return states is not None and all(_read_state(key) == state for key, state in states.items())


@dataclass(eq=False)
class InputTracker:
    """The inputs of one defense, attack or metric, each with its state at the first read."""

    packages: frozenset[str] = frozenset()
    # From earlier calls in this process, whose reads the code may have memoized.
    inherited_states: InputStates = field(default_factory=dict)
    untrackable_cause: str | None = None
    _states: InputStates = field(default_factory=dict)
    # Existing files whose path was passed to a function, which may read them in native code.
    _argument_states: InputStates = field(default_factory=dict)
    _output_keys: set[str] = field(default_factory=set)

    @property
    def states(self) -> InputStates | None:
        """None if the inputs cannot be tracked."""
        if self.untrackable_cause:
            return None
        return self.inherited_states | self._argument_states | self._states

    def add_input(self, key: str) -> None:
        if key not in self._states and key not in self._output_keys:
            self._states[key] = _read_state(key)
            if self._states[key] == _UNTRACKABLE:
                self.mark_untrackable(f"reads the device or pipe {key.partition(':')[2]}")

    def add_argument(self, key: str) -> None:
        if key not in self._argument_states and key not in self._output_keys:
            self._argument_states[key] = _read_state(key)

    def add_output(self, key: str, is_replaced: bool) -> None:
        """Note a written file. If it is replaced, later reads of it are not inputs."""
        self._argument_states.pop(key, None)
        if is_replaced:
            self._output_keys.add(key)

    def inherit_states(self, states: InputStates | None, source_name: str) -> None:
        """Add the input states of the prerequisite `source_name`."""
        if states is None:
            self.mark_untrackable(f"builds on {source_name}")
        self.inherited_states |= states or {}

    def mark_untrackable(self, cause: str) -> None:
        self.untrackable_cause = self.untrackable_cause or cause


_active_trackers: list[InputTracker] = []
_last_trackers: WeakKeyDictionary[type, InputTracker] = WeakKeyDictionary()


@contextmanager
def track_inputs(component: Any) -> Iterator[InputTracker]:
    """Track what `component`, a defense, attack or metric, reads.

    A built-in component is tracked only if it holds a user's module, such as a reference model.
    """
    packages, attributes = list_packages(type(component)), getattr(component, "__dict__", {})
    has_model = any(
        isinstance(value, nn.Module) for name, value in attributes.items() if name[0] != "_"
    )
    if not packages and not has_model:
        yield InputTracker()
        return
    previous = _last_trackers.get(type(component), InputTracker())
    tracker = InputTracker(packages, previous.states or {}, previous.untrackable_cause)
    inspection = inspect_component(component)
    for type_name in sorted(inspection.opaque_types):
        tracker.mark_untrackable(f"holds a {type_name}, whose state is not visible")
    # A memoized function must read its inputs again for them to be tracked.
    for function in inspection.memoized_functions:
        function.cache_clear()
    _install_hooks()
    _active_trackers.append(tracker)
    sys.monitoring.set_events(_MONITORING_ID, sys.monitoring.events.CALL)
    try:
        yield tracker
    finally:
        _active_trackers.remove(tracker)
        if not _active_trackers:
            sys.monitoring.set_events(_MONITORING_ID, sys.monitoring.events.NO_EVENTS)
        _last_trackers[type(component)] = tracker
    if tracker.untrackable_cause and not previous.untrackable_cause:
        log.info(
            "%s %s, so its inputs cannot be tracked and every command computes it again",
            *(component.name, tracker.untrackable_cause),
        )


@cache
def _install_hooks() -> None:
    monitoring, events = sys.monitoring, sys.monitoring.events
    sys.addaudithook(_handle_audit_event)
    monitoring.use_tool_id(_MONITORING_ID, "robvib")
    monitoring.register_callback(_MONITORING_ID, events.CALL, _handle_call)
    monitoring.register_callback(_MONITORING_ID, events.PY_START, _handle_environment_read)
    for method in (type(os.environ).__getitem__, type(os.environ).__iter__):
        monitoring.set_local_events(_MONITORING_ID, method.__code__, events.PY_START)


def _find_trackers(frame: FrameType | None) -> list[InputTracker]:
    """Return the active trackers, or none if `frame` runs on behalf of robvib or an import."""
    while frame and _active_trackers:
        module = str(frame.f_globals.get("__name__"))
        is_internal = module.startswith("robvib.") and not module.startswith(_READER_MODULES)
        if is_internal or frame.f_code.co_filename.startswith("<frozen importlib"):
            return []
        filename = frame.f_code.co_filename
        if any(is_component_code(filename, module, t.packages) for t in _active_trackers):
            break
        frame = frame.f_back
    # A stack without a frame of robvib belongs to a thread, which the component may have started.
    return list(_active_trackers)


def _handle_environment_read(code: CodeType, _offset: int) -> None:
    frame = sys._getframe(1)
    for tracker in _find_trackers(frame):
        if code.co_name == "__iter__":
            tracker.add_input("variable names:")
        elif isinstance(name := frame.f_locals["key"], str | bytes):
            tracker.add_input(f"variable:{os.fsdecode(name)}")


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active_trackers:
        return
    if event.startswith(_UNTRACKABLE_EVENTS):
        for tracker in _find_trackers(sys._getframe(1)):
            tracker.mark_untrackable(f"uses {event}")
    # The path may be a descriptor, whose `os.open` had an event of its own.
    elif event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        path = os.fsdecode(arguments[0] or ".")
        for tracker in _find_trackers(sys._getframe(1)):
            if event != "open":
                tracker.add_input(f"listing:{path}")
            elif (is_replaced := arguments[2] & (os.O_TRUNC | os.O_EXCL)) or (
                arguments[2] & os.O_WRONLY
            ):
                tracker.add_output(f"file:{path}", bool(is_replaced))
            else:
                tracker.add_input(f"file:{path}")


def _handle_call(code: CodeType, _offset: int, function: Any, first_argument: Any) -> Any:
    is_path = issubclass(type(first_argument), str | bytes | PurePath)
    if any(function is stat_function for stat_function in _STAT_FUNCTIONS):
        for tracker in _find_trackers(sys._getframe(1)) if is_path else []:
            tracker.add_input(f"file:{os.fsdecode(first_argument)}")
    elif function is os.getcwd:
        for tracker in _find_trackers(sys._getframe(1)):
            tracker.add_input("working directory:")
    elif not is_custom_file(code.co_filename):
        # This call site then runs at full speed.
        return sys.monitoring.DISABLE
    elif cause := _explain_untrackable_call(function, first_argument):
        for tracker in _find_trackers(sys._getframe(1)):
            tracker.mark_untrackable(cause)
    elif is_path and Path(os.fsdecode(first_argument)).is_file():
        for tracker in _find_trackers(sys._getframe(1)):
            tracker.add_argument(f"file:{os.fsdecode(first_argument)}")
    return None


def _explain_untrackable_call(function: Any, first_argument: Any) -> str | None:
    """Return why this call may read inputs that raise no event, or None if it cannot."""
    if function is import_module and not _is_library(str(first_argument)):
        return f"imports {first_argument} dynamically"
    if first_argument is sys.stdin and sys.stdin is not None:
        return "reads standard input"
    if isinstance(function, FunctionType):
        return None
    if isinstance(function, MethodDescriptorType):
        module = function.__objclass__.__module__
    elif isinstance(function, BuiltinFunctionType):
        is_method = "." in function.__qualname__
        module = function.__module__ or (type(function.__self__).__module__ if is_method else "")
    else:
        module = str(getattr(function, "__module__", "builtins"))
        filename = getattr(sys.modules.get(module), "__file__", None) or ""
        # Extensions in Rust put their classes into `builtins` by default.
        if module == "builtins" and isinstance(function, type) and function.__flags__ & _HEAP_TYPE:
            return f"calls native code ({function.__name__})"
        if not filename.endswith(tuple(EXTENSION_SUFFIXES)):
            return None
    if module.partition(".")[0] in _TRACKABLE_PACKAGES:
        return None
    return f"calls native code ({module or function.__name__})"


def _is_library(module: str) -> bool:
    filename = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    return bool(filename) and not is_component_code(filename, module, frozenset())
