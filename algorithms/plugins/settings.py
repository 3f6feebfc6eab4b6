"""The schema of `plugin.yaml`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from algorithms.errors import ModelError
from algorithms.filesystem import is_file_missing
from algorithms.findings import FindingType
from algorithms.yaml_settings import OneOrMany, Settings, SettingsError, load_settings

SETTINGS_FILENAME = "plugin.yaml"
MAX_INPUT_SIDE = 8192


def _validate_label(text: str) -> str:
    """A name and a version must fit, with the fingerprint, in a DICOM Long String."""
    if not text.isprintable() or "\\" in text:
        raise ValueError(f"must be one line without a backslash, not {text!r}")
    return text


Label = Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_validate_label)]
Side = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE)]


class InputSettings(Settings):
    size: Annotated[tuple[Side, ...], OneOrMany] | None = None
    pixel_mm: float | None = Field(default=None, ge=0.04, le=10)
    crop: Literal["none", "breast"] = "none"
    channels: int = 1
    mean: Annotated[tuple[float, ...], OneOrMany] = (0.0,)
    std: Annotated[tuple[Annotated[float, Field(gt=0)], ...], OneOrMany] = (1.0,)

    @model_validator(mode="after")
    def _validate_shape(self) -> Self:
        if (self.size is None) == (self.pixel_mm is None):
            raise ValueError("must have either size or pixel_mm")
        if self.size is not None and len(self.size) != 2:
            raise ValueError(f"size must be [rows, columns], not {list(self.size)}")
        if self.channels not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, not {self.channels}")
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise ValueError(f"mean and std must each be one number, or one for each of the {self.channels} channels")
        return self


class OutputSettings(Settings):
    score: str = "score"
    heatmap: str | None = None


class PluginSettings(Settings):
    name: Label
    version: Label
    onnx: str | None = None
    python: str | None = None
    input: InputSettings | None = None
    outputs: OutputSettings = Field(default_factory=OutputSettings)
    threshold: float = Field(ge=0, le=1)
    aggregate: Literal["mean", "max"] = "mean"
    finding_types: Annotated[tuple[FindingType, ...], OneOrMany, Field(min_length=1)] = ("mass",)
    packages: Annotated[tuple[str, ...], OneOrMany] = ()
    timeout_seconds: float = Field(default=120, gt=0, le=86400)

    @model_validator(mode="after")
    def _validate_model(self) -> Self:
        if (self.onnx is None) == (self.python is None):
            raise ValueError("exactly one of the keys onnx and python is required")
        if self.onnx is not None and self.input is None:
            raise ValueError("input is missing: an ONNX plug-in needs input.size or input.pixel_mm")
        if self.python is not None:
            module_name, _, factory_name = self.python.partition(":")
            if not all(part.isidentifier() for part in (*module_name.split("."), *factory_name.split("."))):
                raise ValueError(f"python must be package.module:factory, not {self.python!r}")
            if self.input is not None:
                raise ValueError("input is for ONNX only: a Python plug-in calls View.resize or View.resample")
        return self


def load_plugin_settings(directory: Path) -> PluginSettings:
    if is_file_missing(directory / SETTINGS_FILENAME):
        raise ModelError(f"a plug-in is a directory with {SETTINGS_FILENAME}, and {directory} is not one")
    try:
        return load_settings(directory / SETTINGS_FILENAME, PluginSettings)
    except SettingsError as error:
        raise ModelError(str(error)) from None
