"""This rank's random generators, each as one vector of numbers."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch


def generators(device: torch.device) -> dict[str, torch.Tensor]:
    _, words, gauss = random.getstate()
    legacy: Any = numpy.random.get_state()
    vectors = {"python": [*words, math.nan if gauss is None else gauss]}
    if isinstance(legacy, tuple):  # Else the user has replaced NumPy's global generator.
        vectors["numpy"] = [*legacy[1].tolist(), *legacy[2:]]
    states = {name: torch.tensor(vector, dtype=torch.float64, device="cpu") for name, vector in vectors.items()}
    states["torch.cpu"] = torch.get_rng_state()
    if device.type != "cpu":
        states[f"torch.{device.type}"] = torch.get_device_module(device).get_rng_state(device)
    return states


def restore(states: Mapping[str, torch.Tensor], device: torch.device) -> None:
    for name, state in states.items():
        if name == "python":
            *words, gauss = state.tolist()
            random.setstate((3, tuple(map(int, words)), None if math.isnan(gauss) else gauss))
        elif name == "numpy":
            *words, position, has_gauss, gauss = state.tolist()
            numpy.random.set_state(("MT19937", numpy.array(words, numpy.uint32), int(position), int(has_gauss), gauss))
        elif name == "torch.cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
