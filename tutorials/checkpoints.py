"""Checkpoint files that a crash cannot leave half written."""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any

import torch

FORMAT = 1


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    """Writes beside ``path`` and renames, so ``path`` is always a whole checkpoint."""
    partial = path.with_name(path.name + ".partial")
    with partial.open("wb") as file:
        torch.save({"format": FORMAT, **state}, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Reads what `save_checkpoint` wrote, or ends the script with the reason why it cannot."""
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise SystemExit(
            f"{path} is not a readable checkpoint ({type(error).__name__}). "
            "Restore it from a copy, or run without --resume to start again."
        ) from error
    found = state.get("format") if isinstance(state, dict) else None
    if found != FORMAT:
        raise SystemExit(
            f"{path} has format {found}, but this script reads format {FORMAT}. "
            "Use the version that wrote it, or run without --resume to start again."
        )
    return state
