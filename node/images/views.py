"""Read laterality, projection and view modifiers from coded attributes or vendors' free text."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydicom import Dataset

from algorithms.mammogram import Laterality
from node.images.spacing import read_magnification
from sr_templates.attributes import get_code_string, get_frame_attributes, get_items, get_text, get_texts

SPECIMEN = "SPECIMEN"
SPOT, MAGNIFICATION, IMPLANT_DISPLACED, CLEAVAGE = "spot compression", "magnification", "implant displaced", "cleavage"
UNKNOWN_MODIFIER = "unrecognised modifier"
MIN_MAGNIFICATION = 1.3  # contact views reach about 1.2, and magnification stands start at 1.4
MAX_DESCRIPTION_LENGTH = 256  # four times the limit of LO; some of the patterns take quadratic time


def _index_by_code(names: dict[str, str]) -> dict[str, str]:
    return {code: name for name, codes in names.items() for code in codes.split()}


# Each SNOMED CT code, then its SRT and SNM3 predecessors. Code values are unique, so the scheme is ignored.
PROJECTIONS = _index_by_code(  # CID 4014
    {
        "CC": "399162004 R-10242",
        "MLO": "399368009 R-10226",
        "ML": "399260004 R-10224",
        "LM": "399352003 R-10228",
        "LMO": "399099002 R-10230",
        "FB": "399196006 R-10244",
        "XCCL": "399192008 R-1024A Y-X1770",
        "XCCM": "399101009 R-1024B Y-X1771",
        "XCC": "399265009 R-102CF",
        "SIO": "399188001 R-102D0",
        "ISO": "441555000 R-40AAA",
        SPECIMEN: "127457009 G-8310",
    }
)
MODIFIERS = _index_by_code(  # CID 4015
    {
        SPOT: "399055006 R-102D7",
        MAGNIFICATION: "399163009 R-102D6",
        IMPLANT_DISPLACED: "399209000 R-102D5",
        CLEAVAGE: "399161006 R-102D2",
        "rolled": "399197002 R-102D3 399226006 R-102D4 415670009 R-102C9 414493004 R-102CA",
        "tangential": "399110001 R-102C2",
        "axillary": "399011000 R-102D1 442580003 R-40AB2",
        "anterior compression": "441752004 P2-00161",
        "inframammary fold": "442593008 R-40ABE",
        "nipple in profile": "442581004 R-40AB3",
    }
)
BREAST_LATERALITIES = _index_by_code({"L": "80248007 T-04030", "R": "73056007 T-04020"})

DESCRIPTION_KEYWORDS = ("ViewPosition", "AcquisitionDeviceProcessingDescription", "SeriesDescription", "ProtocolName")
_CC, _ML, _LM = r"CRANI(O|AL)\W*CAUDAL", r"MEDI(O|AL)\W*LATERAL", r"LATER(O|AL)\W*MEDIAL"
PROJECTION_PHRASES = {  # replaced in this order
    rf"({_CC}|\bCC)\W+EXAGGERATED|EXAGGERATED\W+([A-Z]+\W+)?(CC\b|{_CC})": "XCC",
    _CC: "CC",
    r"CAUD(O|AL)\W*CRANIAL": "FB",
    rf"{_ML}\W*OBL[A-Z]*|OBL[A-Z]*\W+{_ML}|\bML\W+OBL[A-Z]*": "MLO",
    rf"{_LM}\W*OBL[A-Z]*": "LMO",
    rf"{_ML}\W*$": "ML",  # a following word could be "oblique" in another language
    rf"{_LM}\W*$": "LM",
}
# A key names the same projection as its values, less precisely.
PROJECTION_REFINEMENTS = {"CC": {"XCC", "XCCL", "XCCM"}, "XCC": {"XCCL", "XCCM"}}
MODIFIER_PHRASES = {
    SPOT: r"SPOT|(?<![A-Z])SPT|FOCAL\W+COMPRESSION",
    MAGNIFICATION: r"(?<!I)MAG(NIF|N?S?(?![A-Z]))",
    IMPLANT_DISPLACED: r"IMPLANTS?\W*DISPLACE|EKLUND",
    CLEAVAGE: r"CLEAVAGE",
    "rolled": r"(?<![A-Z])ROLLED",
    "tangential": r"TANGENTIAL",
    "axillary": r"AXILLARY\W*(TAIL|TISSUE)",
    "anterior compression": r"ANTERIOR\W*COMPRESSION",
    "inframammary fold": r"INFRA\W?MAMMARY",
    "nipple in profile": r"NIPPLE\W*(IN\W*)?PROFILE",
}
MODIFIER_PREFIXES = {"S": SPOT, "M": MAGNIFICATION}
MODIFIER_SUFFIXES = _index_by_code(  # the ACR abbreviations of CID 4015
    {
        IMPLANT_DISPLACED: "ID",
        CLEAVAGE: "CV",
        "rolled": "RL RM RS RI",
        "tangential": "TAN",
        "axillary": "AT AX",
        "anterior compression": "AC",
        "inframammary fold": "IMF",
        "nipple in profile": "NP",
    }
)
_SUFFIX_PATTERN = "|".join(MODIFIER_SUFFIXES)
# A radiographer's view label, such as RMLO, LCCID or RMCC.
VIEW_LABEL_PATTERN = re.compile(
    rf"(?P<side>[LR])?(?P<prefixes>[MS]{{0,2}})(?P<view>{'|'.join(PROJECTIONS.values())})"
    rf"(?P<suffixes>({_SUFFIX_PATTERN})*)"
)
LATERALITY_TOKENS: dict[str, Laterality] = {"L": "L", "LEFT": "L", "LT": "L", "R": "R", "RIGHT": "R", "RT": "R"}


@dataclass(frozen=True)
class ViewPosition:
    laterality: Laterality | None = None
    projection: str | None = None
    modifiers: frozenset[str] = frozenset()
    conflict: str | None = None  # names the attributes that disagree; the value in dispute is then None


def read_position(dataset: Dataset) -> ViewPosition:
    """Combine the coded attributes and the free text. A modifier in any of them counts."""
    view = next(iter(get_items(dataset, "ViewCodeSequence")), Dataset())
    descriptions = {"ViewCodeSequence.CodeMeaning": get_code_string(view, "CodeMeaning")}
    descriptions |= {keyword: get_code_string(dataset, keyword) for keyword in DESCRIPTION_KEYWORDS}
    text_positions = {keyword: _parse_description(text) for keyword, text in descriptions.items()}

    projection, projection_conflict = _resolve_projection(
        {"ViewCodeSequence": PROJECTIONS.get(get_text(view, "CodeValue"))}
        | {keyword: position.projection for keyword, position in text_positions.items()}
    )
    laterality, laterality_conflict = _resolve_laterality(dataset, text_positions)
    modifiers = frozenset(_read_modifiers(dataset)).union(*(position.modifiers for position in text_positions.values()))
    return ViewPosition(laterality, projection, modifiers, laterality_conflict or projection_conflict)


def names_projection(description: str) -> bool:
    return _parse_description(description).projection is not None


def _resolve_projection(projections: Mapping[str, str | None]) -> tuple[str | None, str | None]:
    """Return the projection, or a conflict. `projections` is keyed by attribute."""
    values = set(projections.values())
    if SPECIMEN in values:  # the modality still records the gantry's projection
        return SPECIMEN, None
    precise = {
        keyword: projection
        for keyword, projection in projections.items()
        if projection and not values & PROJECTION_REFINEMENTS.get(projection, set())
    }
    conflict = _describe_conflict("view", precise)
    return None if conflict else next(iter(precise.values()), None), conflict


def _resolve_laterality(
    dataset: Dataset, text_positions: Mapping[str, ViewPosition]
) -> tuple[Laterality | None, str | None]:
    """Return the laterality, or a conflict. Text that names no projection can contradict, but is no source."""
    sources = {
        "ImageLaterality": get_code_string(dataset, "ImageLaterality"),
        "FrameLaterality": get_code_string(get_frame_attributes(dataset, "FrameAnatomySequence"), "FrameLaterality"),
        "Laterality": get_code_string(dataset, "Laterality"),
    }
    sources |= {keyword: text.laterality or "" for keyword, text in text_positions.items() if text.projection}
    evidence = sources | {keyword: text.laterality or "" for keyword, text in text_positions.items()}
    evidence["ImageType"] = next((value for value in get_texts(dataset, "ImageType") if value in ("LEFT", "RIGHT")), "")
    for region in get_items(dataset, "AnatomicRegionSequence")[:1]:
        evidence["AnatomicRegionSequence"] = BREAST_LATERALITIES.get(get_text(region, "CodeValue"), "")
    sides = {keyword: LATERALITY_TOKENS[value] for keyword, value in evidence.items() if value in LATERALITY_TOKENS}
    conflict = _describe_conflict("side", sides)
    return None if conflict else LATERALITY_TOKENS.get(next(filter(None, sources.values()), "")), conflict


def _describe_conflict(subject: str, values: Mapping[str, str]) -> str | None:
    if len(set(values.values())) < 2:
        return None
    statements = ", ".join(f"{keyword} gives {value}" for keyword, value in values.items())
    return f"its attributes disagree on the {subject} ({statements})"


def _read_modifiers(dataset: Dataset) -> Iterator[str]:
    """Yield the modifiers in codes, the paddle, the comments and the geometry, which name no projection."""
    for parent in (dataset, *get_items(dataset, "ViewCodeSequence")):
        for item in get_items(parent, "ViewModifierCodeSequence"):
            code, meaning = get_text(item, "CodeValue"), get_code_string(item, "CodeMeaning")
            if code in MODIFIERS:
                yield MODIFIERS[code]
            elif code or meaning:
                yield from _find_modifier_phrases(meaning) or {UNKNOWN_MODIFIER}
    for acquisition in (dataset, *get_items(dataset, "XRay3DAcquisitionSequence")):
        yield from _find_modifier_phrases(get_code_string(acquisition, "PaddleDescription"))
        if read_magnification(acquisition) >= MIN_MAGNIFICATION:
            yield MAGNIFICATION
    yield from _find_modifier_phrases(get_code_string(dataset, "ImageComments"))


def _find_modifier_phrases(text: str) -> set[str]:
    return {modifier for modifier, phrase in MODIFIER_PHRASES.items() if re.search(phrase, text.replace("_", " "))}


def _parse_description(description: str) -> ViewPosition:
    """Parse upper-case text. A laterality or projection is None unless the text names exactly one."""
    modifiers = _find_modifier_phrases(description)
    description = description[:MAX_DESCRIPTION_LENGTH].replace("_", " ")
    for phrase, abbreviation in PROJECTION_PHRASES.items():
        description = re.sub(phrase, f" {abbreviation} ", description)
    tokens: list[str] = []
    for token in re.findall(r"[A-Z]+", re.sub(r"\b[LR]\d", " ", description)):  # R2 is a product, not a side
        if label := VIEW_LABEL_PATTERN.fullmatch(token):
            modifiers.update(MODIFIER_PREFIXES[letter] for letter in label["prefixes"])
            tokens += [label["side"] or "", label["view"], *re.findall(_SUFFIX_PATTERN, label["suffixes"])]
        else:
            tokens.append(token)
    projections = set(tokens) & set(PROJECTIONS.values())
    # Abbreviations are ambiguous, so they count only beside a projection or as the whole text.
    if projections or len(tokens) == 1:
        modifiers.update(MODIFIER_SUFFIXES[token] for token in tokens if token in MODIFIER_SUFFIXES)
    else:
        tokens = [token for token in tokens if token in ("LEFT", "RIGHT")]
    lateralities = {LATERALITY_TOKENS[token] for token in tokens if token in LATERALITY_TOKENS}
    return ViewPosition(
        lateralities.pop() if len(lateralities) == 1 else None,
        projections.pop() if len(projections) == 1 else None,
        frozenset(modifiers),
    )
