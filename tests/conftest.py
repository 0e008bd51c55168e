import gc
import os

import pytest
import torch

from robvib.utils.art_config import create_art_config

FULL_DATA = os.environ.get("ROBVIB_DATA")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each take every core spend their time spinning on each other.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection():
    # Each worker of pytest-xdist imports ART while it collects.
    create_art_config()
    gc.disable()


def pytest_collection_finish():
    # The toolkits' modules hold millions of objects, which every full collection would walk.
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    # Or Triton reports its frozen objects as leaks.
    gc.unfreeze()


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBVIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ROBVIB_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def require_full_data(monkeypatch):
    if not FULL_DATA:
        pytest.skip("needs the full data sets in ROBVIB_DATA")
    monkeypatch.setenv("ROBVIB_DATA", FULL_DATA)


@pytest.fixture
def run(capsys):
    """The command line, in this process: returns the exit code, stdout and stderr."""
    from robvib.cli import main

    def run(line, *more):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *map(str, more)])
        return (stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def limit_square_queries(monkeypatch):
    """AutoAttack's last stage takes seconds on any survivor, however small the model."""
    from robvib.attacks.adapters import autoattack

    toolkit = autoattack._build_autoattack

    def build_with_fewer_queries(*arguments, **options):
        attack = toolkit(*arguments, **options)
        attack.square.n_queries = 300
        return attack

    monkeypatch.setattr(autoattack, "_build_autoattack", build_with_fewer_queries)


@pytest.fixture
def synthetic_file(tmp_path):
    from helpers.synthetic import save_synthetic_data

    return save_synthetic_data(tmp_path / "blobs.npz")
