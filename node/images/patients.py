"""Compare the patient attributes of images that share a Patient ID. No message quotes a value."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from node.images.header import Header
from sr_templates.attributes import get_code_string, get_text
from sr_templates.sanitise import normalise_date

MALE_CAVEAT = "the patient is male, and the models are not validated on men"
MAX_STUDY_DATE_SPAN_DAYS = 1  # an exam may cross midnight


@dataclass(frozen=True)
class _Demographics:
    name_parts: frozenset[str]
    birth_date: str

    @classmethod
    def from_header(cls, header: Header) -> _Demographics:
        letters = (letter for letter in unicodedata.normalize("NFKD", header.patient_name) if letter not in "'\u2019")
        name = "".join(letter for letter in letters if not unicodedata.combining(letter)).casefold()
        birth_date = normalise_date(get_text(header.dataset, "PatientBirthDate"))
        return cls(frozenset(re.findall(r"[^\W_]+", name[:256])), birth_date)

    def has_other_name(self, other: _Demographics) -> bool:
        """Ignore case, accents, order, abbreviation, and parts that only one name has, such as a middle name."""
        first, second = self.name_parts, other.name_parts
        return not _is_abbreviation(first, second) and not _is_abbreviation(second, first)

    def has_other_birth_date(self, other: _Demographics) -> bool:
        return bool(self.birth_date and other.birth_date) and self.birth_date != other.birth_date


def split_by_demographics(headers: Sequence[Header]) -> list[list[Header]]:
    """Split images with one Patient ID into patients who differ in both name and birth date."""
    demographics = {header: _Demographics.from_header(header) for header in headers}
    groups: list[set[_Demographics]] = []
    for entry in sorted(set(demographics.values()), key=lambda entry: (entry.birth_date, sorted(entry.name_parts))):
        for group in groups:
            if not any(entry.has_other_birth_date(other) and entry.has_other_name(other) for other in group):
                group.add(entry)
                break
        else:
            groups.append({entry})
    return [[header for header in headers if demographics[header] in group] for group in groups]


def list_patient_caveats(headers: Sequence[Header]) -> Iterator[str]:
    """Yield the reasons, in the patient and study attributes, why an exam is at most `partial`."""
    pairs = list(combinations(set(map(_Demographics.from_header, headers)), 2))
    sexes = {get_code_string(header.dataset, "PatientSex")[:1] for header in headers}
    study_days = [header.study_date.toordinal() for header in headers if header.study_date] or [0]
    conflicts = {
        "PatientName": any(first.has_other_name(second) for first, second in pairs),
        "PatientBirthDate": any(first.has_other_birth_date(second) for first, second in pairs),
        "PatientSex": sexes >= {"F", "M"},
        "StudyDate": max(study_days) - min(study_days) > MAX_STUDY_DATE_SPAN_DAYS,
    }
    if keywords := [keyword for keyword, is_conflict in conflicts.items() if is_conflict]:
        yield f"the images disagree on {' and '.join(keywords)}, so they may not be of one exam"
    if "M" in sexes and "F" not in sexes:
        yield MALE_CAVEAT


def _is_abbreviation(parts: frozenset[str], full_parts: frozenset[str]) -> bool:
    return all(any(full_part.startswith(part) for full_part in full_parts) for part in parts)
