"""The DICOM node and its commands. The Python entry points are `node.analyse` and `node.evaluate`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from node.batch.api import ExamResult, analyse
    from node.evaluation.api import Evaluation, evaluate

__all__ = ["Evaluation", "ExamResult", "analyse", "evaluate"]


def __getattr__(name: str) -> Any:
    """Import the API lazily: it loads the image libraries, which `mammocad status` does not need."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "node.evaluation.api" if name in ("Evaluation", "evaluate") else "node.batch.api"
    return getattr(import_module(module_name), name)
