"""The `reading` section of the configuration."""

import re
import unicodedata
from functools import lru_cache
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from node.config.delivery import ClientTls
from node.config.types import ConfigSection, Host, OneOrMany, Port, ServerTls, is_loopback
from node.reading_policy import VOTING_POLICIES, Opinion, Policy

Proportion = Annotated[float, Field(ge=0, le=1)]
# BI-RADS. Programmes differ on 0 and 3, so those are refused until a site says what they mean.
DEFAULT_OPINIONS: dict[str, Opinion] = {
    "1": "normal",
    "2": "normal",
    **dict.fromkeys(("4", "4a", "4b", "4c", "5"), "recall"),
}
TITLES = frozenset(("dr", "dra", "doctor", "prof", "professor", "med", "md", "phd", "frcr", "mr", "mrs", "ms"))


def _normalise_field_name(name: str) -> str:
    if not re.fullmatch(r"(OBR|ORC|IPC)-[1-9]\d?", name := name.strip().upper()):
        raise ValueError(f"must be a field of OBR, ORC or IPC, such as OBR-18, not {name!r}")
    return name


def normalise_name(name: str) -> str:
    """Return `name` in NFKC form, case-folded, with single spaces and without non-printing characters."""
    visible = "".join(
        character for character in unicodedata.normalize("NFKC", name) if character.isprintable() or character.isspace()
    )
    return " ".join(visible.split()).casefold()


@lru_cache(maxsize=4096)
def normalise_reader_name(name: str) -> str:
    """Return a key that ignores punctuation, accents, titles, word order and leading zeros. It is idempotent."""
    text = re.sub(r"[\u0300-\u036f'\u2019]", "", unicodedata.normalize("NFKD", normalise_name(name)))
    text = "".join(" " if unicodedata.category(character)[0] in "PS" else character for character in text)
    numbers = [digits.lstrip("0") or "0" for digits in re.findall(r"\d+", text)]
    tokens = re.sub(r"\d", " ", text).split()
    initials = "".join(token for token in tokens if len(token) == 1)
    words = sorted(filter(None, [initials, *(token for token in tokens if len(token) > 1)]))
    return " ".join([*([word for word in words if word not in TITLES] or words), *numbers]) or normalise_name(name)


def normalise_accession_loosely(accession: str) -> str:
    """Return a key that ignores what a spreadsheet or typist changes: leading zeros, a final `.0` and punctuation."""
    return re.sub(r"[.,]0+$|[\W_]", "", normalise_name(accession)).lstrip("0")


class Hl7Listener(ConfigSection):
    host: Host = "127.0.0.1"
    port: Port = 2575
    senders: Annotated[tuple[Host, ...], OneOrMany] = ()
    tls: ServerTls | None = None

    @model_validator(mode="after")
    def _require_senders(self) -> Self:
        if not self.senders and not is_loopback(self.host):
            raise ValueError(f"must list its senders, since {self.host} is not loopback")
        return self


class Hl7Receiver(ConfigSection):
    host: Host = "127.0.0.1"
    port: Port = 2576
    application: str = ""
    facility: str = ""
    tls: ClientTls | None = None
    timeout_seconds: float = Field(default=30, gt=0)


class Hl7Settings(ConfigSection):
    listen: Hl7Listener | None = None
    send: Hl7Receiver | None = None
    accession_fields: Annotated[tuple[Annotated[str, AfterValidator(_normalise_field_name)], ...], OneOrMany] = (
        "OBR-18",
        "OBR-3",
    )
    read_code: str = "BIRADS"
    consensus_code: str = "CONSENSUS"
    opinions: dict[str, Opinion] = Field(default=DEFAULT_OPINIONS)

    @field_validator("opinions")
    @classmethod
    def _normalise_opinions(cls, opinions: dict[str, Opinion]) -> dict[str, Opinion]:
        normalised = {normalise_name(value): opinion for value, opinion in opinions.items()}
        if len(normalised) < len(opinions):
            raise ValueError("must name each value once, whatever its letter case")
        return normalised


class ReadingSettings(ConfigSection):
    policy: Policy = "assist"
    screening: dict[str, str] = Field(default_factory=dict)
    readers: dict[str, Annotated[tuple[str, ...], OneOrMany]] = Field(default_factory=dict)  # name -> aliases
    deadline_seconds: float = Field(default=3600, gt=0)
    overdue_hours: float = Field(default=72, gt=0)
    min_exams: int = Field(default=1000, ge=0)
    min_cancers: int = Field(default=30, ge=0)
    min_sensitivity: Proportion = 0.6
    max_flag_rate: Proportion = 0.1
    non_inferiority_margin: Proportion = 0.05
    hl7: Hl7Settings = Field(default_factory=Hl7Settings)

    def resolve_reader_name(self, name: str) -> str:
        """Return the normalised primary name of the reader that `name` is, or is an alias of."""
        normalised = normalise_reader_name(name)
        return next(
            (
                normalise_reader_name(primary)
                for primary, aliases in self.readers.items()
                if normalised in map(normalise_reader_name, aliases)
            ),
            normalised,
        )

    @field_validator("screening")
    @classmethod
    def _validate_screening(cls, screening: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        if info.context and info.context.get("skip_slow_checks"):  # importing pydicom would double the time of `status`
            return screening
        for path, pattern in screening.items():
            from pydicom.datadict import keyword_dict

            if unknown_keywords := [keyword for keyword in path.split(".") if keyword not in keyword_dict]:
                raise ValueError(f"must use DICOM keywords, such as StudyDescription, not {unknown_keywords[0]!r}")
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"must give {path} a regular expression, not {pattern!r} ({error.msg})") from None
        return screening

    @field_validator("readers")
    @classmethod
    def _validate_unique_names(cls, readers: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        names = [
            name
            for primary, aliases in readers.items()
            for name in {normalise_reader_name(primary), *map(normalise_reader_name, aliases)}
        ]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"must map each name to one reader, but {duplicates[0]!r} is duplicated")
        return readers

    @model_validator(mode="after")
    def _require_screening(self) -> Self:
        if self.policy in VOTING_POLICIES and not self.screening:
            raise ValueError(
                f"needs reading.screening under the policy {self.policy}, as in `screening: {{StudyDescription: "
                "^screening}`, so that no diagnostic exam loses a human read"
            )
        return self
