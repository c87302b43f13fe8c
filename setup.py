"""The optional C extension. Everything else is declared in pyproject.toml."""

import os
import sysconfig

from setuptools import Extension, setup

NATIVE = "shardflow/native"
PARTS = ("checksum", "decode", "resize", "runs", "spans", "tar")
# Free-threaded Python has no limited API.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "shardflow.native._c",
            sources=[f"{NATIVE}/{name}.c" for name in ("module", *PARTS)],
            depends=[f"{NATIVE}/{name}.h" for name in PARTS],
            libraries=["jpeg", "m"],
            define_macros=[("Py_LIMITED_API", "0x030A0000")] if LIMITED else [],
            # Without contraction every CPU computes the same filter weights. Without the last flag a
            # libjpeg that is not libjpeg-turbo would build, and then fail to load.
            extra_compile_args=["-O3", "-ffp-contract=off", "-Werror=implicit-function-declaration"],
            py_limited_api=LIMITED,
            optional=not os.environ.get("SHARDFLOW_REQUIRE_EXTENSION"),
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED else {},
)
