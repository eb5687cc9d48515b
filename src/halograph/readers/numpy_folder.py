"""A folder of NumPy arrays, each named after an argument of `halograph.build`."""

from pathlib import Path

import numpy as np

from halograph.errors import HalographError

_NAMES = {"ids", "x", "y", "split"} | {
    f"edge_{name}" for name in ("index", "weight", "attr", "type", "split")
}


def is_numpy_folder(path: Path) -> bool:
    return (path / "edge_index.npy").is_file()


def read_numpy_folder(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays by name, memory-mapped, and notes on the files left out."""
    files = sorted(path.glob("*.npy"))
    arrays = {file.stem: _map(file) for file in files if file.stem in _NAMES}
    others = ", ".join(file.name for file in files if file.stem not in _NAMES)
    return arrays, [f"Files left out: {others}."] if others else []


def _map(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError:
        raise
    except Exception as error:  # NumPy's header parser raises many kinds.
        raise HalographError(
            f"{path} is not a whole, plain NumPy array, and pickles are never read ({error}). "
            "Save numbers or fixed-width strings with numpy.save."
        ) from None
