"""The schema of `manifest.json`, which lists the models of a directory."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from algorithms.errors import ModelError
from algorithms.filesystem import is_file_missing

MANIFEST_FILENAME = "manifest.json"
OPERATING_POINT_PREFIX = "operating-point-"
SCORE_WEIGHTS_MODEL = "score-weights"


class _ModelRecord(BaseModel, strict=True):
    files: list[Annotated[str, Field(pattern=r"^[^/]+\.(onnx|npz)$")]]
    settings: dict[str, Any]
    upstream: dict[str, str]


class _Manifest(BaseModel):
    name: Annotated[str, Field(min_length=1)]
    version: str | int | float
    models: dict[str, _ModelRecord]


class _OperatingPointSettings(BaseModel, strict=True):
    threshold: Annotated[float, Field(ge=0, le=1)]
    mark_thresholds: Annotated[list[FiniteFloat], Field(min_length=1)]
    band_edges: Annotated[list[FiniteFloat], Field(min_length=9, max_length=9)]
    birads_edges: Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)]


class _ScoreWeightsSettings(BaseModel, strict=True):
    mass: dict[str, FiniteFloat]
    calcification_cluster: dict[str, FiniteFloat]
    max_weight: Annotated[float, Field(ge=0, le=1)]


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the validated manifest as plain values."""
    if is_file_missing(path := directory / MANIFEST_FILENAME):
        raise ModelError(f"{directory} has no {MANIFEST_FILENAME}: give a directory that `mammocad train` wrote")
    key_prefix: tuple[str, ...] = ()
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        _Manifest.model_validate(manifest)
        for name, record in manifest["models"].items():
            key_prefix = "models", name, "settings"
            if name.startswith(OPERATING_POINT_PREFIX):
                _OperatingPointSettings.model_validate(record["settings"])
            elif name == SCORE_WEIGHTS_MODEL:
                _ScoreWeightsSettings.model_validate(record["settings"])
    except ValidationError as error:
        details = error.errors()[0]
        key = ".".join(map(str, (*key_prefix, *details["loc"]))) or "the top level"
        reason = "must be a JSON object" if details["type"] == "model_type" else details["msg"]
        raise ModelError(f"{path} is malformed: {key}: {reason}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read as JSON: {error}") from None
    return manifest
