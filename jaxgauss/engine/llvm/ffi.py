"""The structures of XLA's foreign-function interface, by name."""

import ctypes
import sys
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from string import Template
from typing import Any


def _structure(*fields: tuple[str, Any], header: bool = True) -> Any:
    start = [("struct_size", c_size_t), ("extension_start", c_void_p)] if header else []
    return type("Structure", (ctypes.Structure,), {"_fields_": [*start, *fields]})


def _pointers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in names.split()]


_VERSION = _structure(("major_version", c_int), ("minor_version", c_int))
_LISTS = {
    name: _structure(("size", c_int64), *_pointers(fields))
    for name, fields in {
        "Args": "types args",
        "Rets": "types rets",
        "Attrs": "types names attrs",
    }.items()
}
_BASE = _structure(("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), header=False)
STRUCTURES = _LISTS | {
    "Api_Version": _VERSION,
    "Extension_Base": _BASE,
    "Metadata_Extension": _structure(
        ("extension_base", _BASE), ("metadata", c_void_p), header=False
    ),
    "Metadata": _structure(
        ("struct_size", c_size_t), ("api_version", _VERSION), ("traits", c_int), header=False
    ),
    "Buffer": _structure(("dtype", c_int), ("data", c_void_p)),
    "Array": _structure(("dtype", c_int), ("size", c_size_t), ("data", c_void_p), header=False),
    "CallFrame": _structure(
        *_pointers("api ctx"),
        ("stage", c_int),
        *((name.lower(), own) for name, own in _LISTS.items()),
    ),
    "Error_Create_Args": _structure(("message", c_void_p), ("errc", c_int)),
    "Error_Destroy_Args": _structure(("error", c_void_p)),
    "ThreadPool_Schedule_Args": _structure(*_pointers("ctx task data")),
    "ThreadPool_NumThreads_Args": _structure(*_pointers("ctx num_threads")),
    "Api": _structure(
        ("api_version", _VERSION),
        *_pointers("internal_api Error_Create _unused Error_Destroy"),
        ("_others", c_void_p * 8),
        *_pointers("ThreadPool_Schedule ThreadPool_NumThreads"),
    ),
}
"""The structures of `xla/ffi/api/c_api.h` in jaxlib, each as far as the last field that is used."""


def offset(path: str) -> int:
    """The place in bytes of a field such as "CallFrame.args.size"."""
    name, *fields = path.split(".")
    structure, total = STRUCTURES[name], 0
    for field in fields:
        total += getattr(structure, field).offset
        structure = dict(structure._fields_)[field]
    return total


# Python's locks need no interpreter, exist on every system, and may be released by any thread.
SYMBOLS = "PyThread_allocate_lock PyThread_acquire_lock PyThread_release_lock PyThread_free_lock"


class _Filled(Template):
    idpattern = r"[\w.]+"


@cache
def runtime() -> str:
    """The code that all kernels share, with the sizes and offsets filled in."""
    template = _Filled(Path(__file__).with_name("threads.ll").read_text("utf-8"))
    names = template.get_identifiers()
    advice = "i32 @madvise(ptr, i64, i32)"
    advice = (
        f"declare {advice}\n" if sys.platform == "linux" else f"define {advice} {{ret i32 0}}\n"
    )
    return advice + template.substitute(
        {name: offset(name) if "." in name else ctypes.sizeof(STRUCTURES[name]) for name in names}
    )
