"""Checks that the pipeline can use a site's model directory. The bundled model of each name is the reference."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from algorithms.errors import ModelError
from algorithms.findings import FINDING_TYPES
from algorithms.models import BUNDLED_MODEL_DIRECTORY, TRAINING_IMAGES_RECORD, ModelRepository
from algorithms.models.manifest import MANIFEST_FILENAME, SCORE_WEIGHTS_MODEL
from algorithms.models.sessions import create_session

type TensorSignature = tuple[str, list[int | None]]  # element type and dimensions; None is a dynamic dimension


def validate_site_models(models: ModelRepository) -> None:
    """Raise `ModelError` unless the directory replaces at least one model, and each of its files is usable."""
    directory = models.directories[0]
    known_names = (models.site_records.keys() & models.bundled_records.keys()) - {TRAINING_IMAGES_RECORD}
    if not known_names:
        raise ModelError(
            f"{directory / MANIFEST_FILENAME} lists no model that a method uses "
            f"(it lists {', '.join(sorted(models.site_records)) or 'none'})"
        )
    for name in sorted(known_names):
        files = models.site_records[name]["files"]
        if models.bundled_records[name]["files"] and not {f"{name}.onnx", f"{name}.npz"}.intersection(files):
            raise ModelError(f"{directory / MANIFEST_FILENAME} lists the model {name} without {name}.onnx or .npz")
        if missing_files := [file for file in files if not (directory / file).is_file()]:
            raise ModelError(f"{directory / MANIFEST_FILENAME} lists {missing_files[0]}, which does not exist")
    for kind in FINDING_TYPES:
        names, expected_names = (
            records[SCORE_WEIGHTS_MODEL]["settings"][kind].keys()
            for records in (models.records, models.bundled_records)
        )
        if names != expected_names:
            raise ModelError(
                f"{directory / MANIFEST_FILENAME} has the {kind} weights {sorted(names)}, "
                f"expected {sorted(expected_names)}"
            )
    for name in sorted(models.bundled_records):
        if (path := directory / f"{name}.onnx").is_file():
            _validate_graph(path, models.get_settings(name))
        if (path := directory / f"{name}.npz").is_file() and not zipfile.is_zipfile(path):
            raise ModelError(f"{path} is not a NumPy .npz file")


def _validate_graph(path: Path, settings: Mapping[str, Any]) -> None:
    inputs, outputs = _read_signature(path)
    if not (bundled_path := BUNDLED_MODEL_DIRECTORY / path.name).is_file():
        return
    expected_inputs, expected_outputs = _read_signature(bundled_path)
    # A classifier's widths depend on the features that were selected and on the classes in the site's labels.
    for key, signatures in (("features", expected_inputs), ("classes", expected_outputs)):
        if key in settings:
            signatures[-1][1][-1] = len(settings[key])
    for role, actual, expected in (("inputs", inputs, expected_inputs), ("outputs", outputs, expected_outputs)):
        if not _is_compatible(actual, expected, is_input=role == "inputs"):
            raise ModelError(f"{path} has the {role} {_format_tensors(actual)}, expected {_format_tensors(expected)}")


def _read_signature(path: Path) -> tuple[list[TensorSignature], list[TensorSignature]]:
    def describe_tensor(tensor: Any) -> TensorSignature:
        return tensor.type, [size if isinstance(size, int) else None for size in tensor.shape]

    session = create_session(path, optimise=False)
    return list(map(describe_tensor, session.get_inputs())), list(map(describe_tensor, session.get_outputs()))


def _is_compatible(actual: Sequence[TensorSignature], expected: Sequence[TensorSignature], *, is_input: bool) -> bool:
    """An input must be dynamic wherever the reference is. An output's dynamic size may just be unknown to ONNX."""
    return len(actual) == len(expected) and all(
        actual_type == expected_type
        and len(actual_shape) == len(expected_shape)
        and all(
            actual_size in (None, expected_size) or (expected_size is None and not is_input)
            for actual_size, expected_size in zip(actual_shape, expected_shape, strict=True)
        )
        for (actual_type, actual_shape), (expected_type, expected_shape) in zip(actual, expected, strict=True)
    )


def _format_tensors(signatures: Sequence[TensorSignature]) -> str:
    return " and ".join(f"{element_type} {shape}".replace("None", "any") for element_type, shape in signatures)
