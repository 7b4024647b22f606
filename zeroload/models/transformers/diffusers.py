"""What a diffusers model says about its own checkpoints."""

from __future__ import annotations

import json
import sys
from typing import Any

from zeroload.formats.folder import CONFIG_NAME
from zeroload.models.wrappers import own_class


def is_diffusers(model: Any) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return modeling is not None and isinstance(model, modeling.ModelMixin)


def with_todays_names(model: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Old checkpoints, such as that of Stable Diffusion's VAE, have other names in their attention blocks."""
    values = dict(values)
    model._fix_state_dict_keys_on_load(values)
    return values


def side_files(model: Any) -> dict[str, bytes]:
    if not hasattr(model, "to_json_string"):
        return {}
    config = json.loads(model.to_json_string()) | {"_class_name": own_class(model).__name__}
    return {CONFIG_NAME: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"}
