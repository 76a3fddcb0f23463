"""Compiles the kernels. pyproject.toml has everything else."""

import os
from pathlib import Path

import numpy as np
from Cython.Build import cythonize
from setuptools import Extension, setup

kernels = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[np.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=["-O3", "-g0"],
    )
    for source in sorted(Path("tokenstream/kernels/compiled").glob("*.pyx"))
]
# Each kernel checks its own indexes, since most of them go through plain pointers.
directives = {"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True}
extensions = cythonize(kernels, build_dir="build/c", compiler_directives=directives, quiet=True)
for extension in extensions:
    # Without a compiler the install goes on, and the NumPy twins run.
    extension.optional = not os.environ.get("TOKENSTREAM_REQUIRE_KERNELS")

setup(ext_modules=extensions)
