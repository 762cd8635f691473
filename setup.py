"""The one thing that pyproject.toml cannot say: the shipped checkpoints go into the package, from outside it."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[*find_namespace_packages(include=["pdecode*", "pallas_kernels*"]), "pdecode.checkpoints"],
    package_dir={"pdecode.checkpoints": "checkpoints"},
)
