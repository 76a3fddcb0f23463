"""Whether the compiled kernels run, or their twins. It is all of one kind or all of the other."""

import logging
import multiprocessing
import os
import pkgutil
from importlib import import_module
from pathlib import Path

_FOLDER = Path(__file__).parent


def use_compiled() -> bool:
    if os.environ.get("TOKENSTREAM_NO_KERNELS"):
        return False
    found = fault()
    # A worker has its name before it imports anything, and its parent has warned.
    if found and multiprocessing.current_process().name == "MainProcess":
        logging.getLogger("tokenstream").warning(
            "tokenstream runs on NumPy, with the same results but more slowly, since %s", found
        )
    return not found


def fault() -> str | None:
    """Why the compiled kernels cannot run, and the remedy."""
    for twin in pkgutil.iter_modules([str(_FOLDER / "twins")]):
        try:
            binary = Path(str(import_module(f"{__package__}.compiled.{twin.name}").__file__))
        except (ImportError, ValueError) as error:  # The second is for another NumPy's binary.
            if (_FOLDER / "compiled" / f"{twin.name}.pyx").exists():
                return (
                    f"it was imported from a clone, where its compiled kernels are missing "
                    f"({error}). Run `make` there, which needs a C compiler and Python's headers. "
                    "Or, to use the package that pip installed, start Python outside the clone."
                )
            return (
                f"its compiled kernels are missing ({error}). Install a C compiler and Python's "
                "headers, and then tokenstream again, with pip's --no-cache-dir."
            )
        # Only a checkout has the sources. A build keeps whole seconds of a binary's time.
        for source in (*binary.parent.glob(f"{twin.name}.pyx"), *binary.parent.glob("*.pxd")):
            if int(source.stat().st_mtime) > binary.stat().st_mtime:
                return f"{source} has changed since it was compiled. Run `make`."
    return None
