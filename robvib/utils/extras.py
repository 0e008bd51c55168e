"""Checks for optional dependencies. The errors give the installation command."""

from importlib.metadata import Distribution, PackageNotFoundError, distribution
from importlib.util import find_spec

from robvib.utils.errors import RobvibError

INSTALL_ROBUSTBENCH = "pip install --force-reinstall --no-deps robustbench==1.1.1"


def require_extra(extra: str, library: str, features: str) -> None:
    """Raise unless `library` is importable. `features` is a plural noun for what needs it."""
    if find_spec(library) is None:
        raise _build_install_error(extra, library, features)


def find_robustbench_distribution(features: str) -> Distribution:
    """Use package metadata, since an import would also find the old copy inside torchattacks."""
    try:
        return distribution("robustbench")
    except PackageNotFoundError:
        suffix = f" && {INSTALL_ROBUSTBENCH}"
        raise _build_install_error("robustbench", "robustbench", features, suffix) from None


def _build_install_error(extra: str, library: str, features: str, suffix: str = "") -> RobvibError:
    return RobvibError(
        f'{features} need {library}; in robvib\'s directory, run: pip install ".[{extra}]"{suffix}'
    )
