"""The table of stage -> method name -> implementation, and the presets.

Implementations are named rather than imported, so that a run loads only the libraries that its methods need.
`algorithms.view` declares the interface of each analysis stage.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Self

THESIS = "Domingues 2015"
GA = "genetic-selection paper"
KARAHALIOU = "Karahaliou et al."
NARVAEZ = "Narváez et al."
SURENDIRAN = "Surendiran et al."


@dataclass(frozen=True)
class Method:
    function: str  # module:name
    paper: str | None = None


_CLASSIFIERS = {
    "mlp": Method("algorithms.diagnosis.classifiers:predict_malignancy_mlp", GA),
    "svm": Method("algorithms.diagnosis.classifiers:predict_malignancy_svm", GA),
    "lda": Method("algorithms.diagnosis.classifiers:predict_malignancy_lda", GA),
}
DETECTOR_SCORE = Method("algorithms.diagnosis.scores:get_detector_malignancy")
NO_DESCRIPTOR = Method("algorithms.diagnosis.scores:return_no_descriptor")

# The first method of each stage is the default.
STAGES: dict[str, dict[str, Method]] = {
    "breast": {
        "learned": Method("algorithms.anatomy.learned:segment_breast"),
        "otsu": Method("algorithms.anatomy.breast:segment_by_otsu", THESIS),
        "median-binarise": Method("algorithms.anatomy.breast:segment_by_median_binarisation", GA),
    },
    "pectoral": {
        "learned": Method("algorithms.anatomy.learned:segment_pectoral_muscle"),
        "sppc": Method("algorithms.anatomy.pectoral:segment_by_sppc", THESIS),
        "sple": Method("algorithms.anatomy.pectoral:segment_by_sple", THESIS),
    },
    "calcifications": {
        "learned": Method("algorithms.calcifications.learned:find_calcifications"),
        "bayesian-surprise": Method("algorithms.calcifications.surprise:find_calcifications", THESIS),
        "dog": Method("algorithms.calcifications.dog:find_calcifications", GA),
    },
    "clustering": {"densest-first": Method("algorithms.calcifications.clustering:cluster_densest_first", GA)},
    "clusters": {
        "learned": Method("algorithms.calcifications.learned_clusters:find_clusters"),
        "grouped": Method("algorithms.calcifications.clustering:find_clusters"),
    },
    "masses": {
        "learned": Method("algorithms.masses.learned:find_masses"),
        "iris-filter": Method("algorithms.masses.iris:find_masses", THESIS),
        "adaptive-threshold": Method("algorithms.masses.threshold:find_masses", GA),
    },
    "contour": {
        "learned": Method("algorithms.masses.learned_contour:outline_mass"),
        "captor": Method("algorithms.masses.captor:outline_mass", THESIS),
        "wavelet-edges": Method("algorithms.masses.wavelet_edges:outline_mass", GA),
    },
    "cluster-contour": {"spot-hull": Method("algorithms.calcifications.spots:outline_cluster")},
    "mass-malignancy": {
        "learned": Method("algorithms.diagnosis.learned:predict_malignancy"),
        **_CLASSIFIERS,
        "sparse-representation": Method("algorithms.diagnosis.sparse:predict_malignancy", NARVAEZ),
        "detector": DETECTOR_SCORE,
    },
    "cluster-malignancy": {
        "learned": Method("algorithms.diagnosis.learned:predict_malignancy"),
        **_CLASSIFIERS,
        "surrounding-texture": Method("algorithms.diagnosis.surrounding_texture:predict_malignancy", KARAHALIOU),
        "detector": DETECTOR_SCORE,
    },
    "shape": {
        "learned": Method("algorithms.diagnosis.learned:predict_shape"),
        "shape-mlp": Method("algorithms.diagnosis.classifiers:predict_shape_mlp", SURENDIRAN),
        "none": NO_DESCRIPTOR,
    },
    "margin": {"learned": Method("algorithms.diagnosis.learned:predict_margin"), "none": NO_DESCRIPTOR},
    "morphology": {"learned": Method("algorithms.diagnosis.learned:predict_morphology"), "none": NO_DESCRIPTOR},
    "density": {
        "learned": Method("algorithms.diagnosis.learned_density:predict_density"),
        "density-knn": Method("algorithms.diagnosis.density:predict_density", THESIS),
    },
    "dense-percent": {
        "learned": Method("algorithms.diagnosis.learned_density:estimate_dense_percent"),
        "none": Method("algorithms.diagnosis.scores:return_no_percent"),
    },
    "screening": {
        "both-views": Method("algorithms.diagnosis.scores:compute_two_view_score"),
        "strongest-finding": Method("algorithms.diagnosis.scores:compute_max_malignancy"),
        "density-split": Method("algorithms.diagnosis.screening:compute_density_split_score", THESIS),
    },
    "birads": {
        "score-bands": Method("algorithms.diagnosis.scores:predict_birads_from_score"),
        "mol-la": Method("algorithms.diagnosis.birads:predict_birads_mol_la", THESIS),
        "mol-cd": Method("algorithms.diagnosis.birads:predict_birads_mol_cd", THESIS),
    },
}


# The options for training the papers' classifiers. Each training task defaults to its own paper's choice.
TRAINING_STAGES: dict[str, dict[str, Method]] = {
    "mass-features": {
        "mass-56": Method("algorithms.features.sets:MASS_56", THESIS),
        "mass-50": Method("algorithms.features.sets:MASS_50", GA),
        "shape-17": Method("algorithms.features.sets:SHAPE_17", SURENDIRAN),
    },
    "cluster-features": {
        "calc-53": Method("algorithms.features.sets:CALC_53", THESIS),
        "cluster-30": Method("algorithms.features.sets:CLUSTER_30", GA),
    },
    "texture-features": {
        "laws": Method("algorithms.features.sets:LAWS", KARAHALIOU),
        "glcm": Method("algorithms.features.sets:GLCM", KARAHALIOU),
        "fos": Method("algorithms.features.sets:FOS", KARAHALIOU),
        "glrlm": Method("algorithms.features.sets:GLRLM", KARAHALIOU),
    },
    "screening-features": {
        "gabor": Method("algorithms.features.sets:GABOR", THESIS),
        "glcm1": Method("algorithms.features.sets:GLCM1", THESIS),
        "glcm2": Method("algorithms.features.sets:GLCM2", THESIS),
        "glrl": Method("algorithms.features.sets:GLRL", THESIS),
        "hu": Method("algorithms.features.sets:HU", THESIS),
        "zernike": Method("algorithms.features.sets:ZERNIKE", THESIS),
        "lbp": Method("algorithms.features.sets:LBP", THESIS),
    },
    "screening-region": {
        "rectangle": Method("algorithms.diagnosis.screening:select_inscribed_rectangle", THESIS),
        "breast": Method("algorithms.diagnosis.screening:select_bounding_box", THESIS),
        "squares": Method("algorithms.diagnosis.screening:select_overlapping_squares", THESIS),
    },
    "screening-classifier": {
        "knn": Method("algorithms.training.screening:create_knn_search_space", THESIS),
        "lda": Method("algorithms.training.screening:create_lda_search_space", THESIS),
        "rbf-svm": Method("algorithms.training.screening:create_rbf_svm_search_space", THESIS),
        "sigmoid-svm": Method("algorithms.training.screening:create_sigmoid_svm_search_space", THESIS),
    },
    "selection": {
        "pearson": Method("algorithms.training.selection:create_pearson_selector", THESIS),
        "dcor": Method("algorithms.training.selection:create_dcor_selector", THESIS),
        "mic": Method("algorithms.training.selection:create_mic_selector", THESIS),
        "genetic": Method("algorithms.training.selection:GeneticSelector", GA),
        "exhaustive": Method("algorithms.training.selection:ExhaustiveSelector", KARAHALIOU),
    },
    "ordinal": {
        "frank-hall": Method("algorithms.diagnosis.ordinal:FrankHall", THESIS),
        "data-replication": Method("algorithms.diagnosis.ordinal:DataReplication", THESIS),
    },
}

# The papers' evaluation protocols, for `mammocad evaluate --protocol`.
PROTOCOLS: dict[str, Method] = {
    "hungarian": Method("algorithms.protocols.stages:run_hungarian", THESIS),
    "contour-metrics": Method("algorithms.protocols.stages:run_contour_metrics", THESIS),
    "integrated": Method("algorithms.protocols.stages:run_integrated", THESIS),
    "repeated-split": Method("algorithms.protocols.cross_validation:run_repeated_split", THESIS),
    "ten-fold": Method("algorithms.protocols.cross_validation:run_ten_fold", GA),
    "leave-one-out": Method("algorithms.protocols.cross_validation:run_leave_one_out", KARAHALIOU),
}
ALL_STAGES = STAGES | TRAINING_STAGES | {"protocol": PROTOCOLS}

_NO_DESCRIPTORS = {"shape": "none", "margin": "none", "morphology": "none"}
PRESETS: dict[str, dict[str, str]] = {
    "default": {stage: next(iter(methods)) for stage, methods in STAGES.items()},
    "thesis": {
        "breast": "otsu",
        "pectoral": "sppc",
        "calcifications": "bayesian-surprise",
        "clusters": "grouped",
        "masses": "iris-filter",
        "contour": "captor",
        "mass-malignancy": "detector",
        "cluster-malignancy": "detector",
        "density": "density-knn",
        "dense-percent": "none",
        "screening": "density-split",
        "birads": "mol-cd",
        **_NO_DESCRIPTORS,
    },
    "ga": {
        "breast": "median-binarise",
        "calcifications": "dog",
        "clusters": "grouped",
        "masses": "adaptive-threshold",
        "contour": "wavelet-edges",
        "mass-malignancy": "mlp",
        "cluster-malignancy": "svm",
        "screening": "strongest-finding",
        **_NO_DESCRIPTORS,
    },
}


class UnknownMethodError(ValueError):
    pass


@dataclass(frozen=True)
class Stage[Implementation]:
    """A key of ALL_STAGES, typed with the interface that the stage's methods implement."""

    name: str

    def load_method(self, method_name: str) -> Implementation:
        implementation: Implementation = resolve_name(ALL_STAGES[self.name][method_name].function)
        return implementation


MASS_FEATURES_STAGE: Stage[list[str]] = Stage("mass-features")
CLUSTER_FEATURES_STAGE: Stage[list[str]] = Stage("cluster-features")
TEXTURE_FEATURES_STAGE: Stage[list[str]] = Stage("texture-features")
SCREENING_FEATURES_STAGE: Stage[list[str]] = Stage("screening-features")


@dataclass(frozen=True)
class MethodSelection:
    """One method for each stage."""

    names: Mapping[str, str]

    @classmethod
    def from_choices(cls, choices: Iterable[str] = (), *, training: bool = False) -> Self:
        """Apply each of `choices` to the defaults in order: a preset name, or STAGE=NAME."""
        table = STAGES | TRAINING_STAGES if training else STAGES
        names = dict(PRESETS["default"])
        for choice in choices:
            stage, separator, name = (part.strip() for part in choice.partition("="))
            if not separator:
                names |= PRESETS[_validate_name(stage, PRESETS, "a method without STAGE=")]
            elif stage in TRAINING_STAGES and not training:
                raise UnknownMethodError(f"{stage} is chosen when a model is fitted: give it to `mammocad train`")
            else:
                names[stage] = _validate_name(name, table[_validate_name(stage, table, "the stage")], stage)
        return cls(names)

    def get_names(self, *stages: str) -> dict[str, str]:
        return {stage: self.names[stage] for stage in stages}

    def __getitem__[Implementation](self, stage: Stage[Implementation]) -> Implementation:
        """Import and return the selected method of `stage`."""
        return stage.load_method(self.names[stage.name])


def _validate_name(name: str, allowed: Iterable[str], description: str) -> str:
    if name not in allowed:
        raise UnknownMethodError(f"{description} must be one of {', '.join(allowed)}, not {name!r}")
    return name
