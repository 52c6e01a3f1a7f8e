"""The names and versions that disk caches hold. Changing one makes users' caches miss."""

import sys
from typing import Any

# Stands for nbgpu's version in keys, so that an upgrade keeps users' caches.
KEY_VERSION = "0.1.0"
# Disk caches know these classes by the homes that they had in release 0.1.0.
FIRST_HOMES = {
    "nbgpu._compact": "nbgpu._feed.storage.compact",
    "nbgpu._items.pipelines": "nbgpu._sources.pipelines",
    "nbgpu._items.split.deferring": "nbgpu._sources.deferring",
    "nbgpu._items.split.pausing": "nbgpu._sources.pausing",
    "nbgpu._items.split.resumable": "nbgpu._sources.resumable",
    "__mp_main__": "__main__",  # as a spawned worker calls the main module
}


def class_name(kind: Any) -> str:
    """The name of a class or a function in disk caches."""
    return f"{FIRST_HOMES.get(kind.__module__, kind.__module__)}:{kind.__qualname__}"


def version_of_package(module: str | None) -> str:
    """Its version without the build, such as "+cpu", so that a cache serves both CPU and GPU."""
    name = (module or "").partition(".")[0]
    if name == "nbgpu":
        return KEY_VERSION
    top = sys.modules.get(name)
    return str(getattr(top, "__dict__", {}).get("__version__")).partition("+")[0]
