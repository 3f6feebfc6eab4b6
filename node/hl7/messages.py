"""HL7 v2 messages: the reads in an ORU^R01, its ACK, and the ORU^R01 that announces an exam's next step."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import hl7

from node.config.reading import Hl7Receiver, Hl7Settings, normalise_name
from node.reading.reads import NewRead, ReadError, parse_laterality
from node.reading_policy import OPINION_SEVERITY, Role
from sr_templates.result import ResultDocument

APPLICATION = "MAMMOCAD"
VERSION = "2.5.1"
# MSH-18, table 0211. ASCII, the default, is a subset of UTF-8.
CHARACTER_SETS = dict.fromkeys(("", "ASCII", "UNICODE UTF-8"), "utf-8") | {
    f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)
}
ESCAPES = str.maketrans(
    {"\\": "\\E\\", "|": "\\F\\", "^": "\\S\\", "&": "\\T\\", "~": "\\R\\"}
    | {chr(code): f"\\X{code:02X}\\" for code in range(32)}
)


class MessageError(Exception):
    """The block is not an HL7 message of a supported type and encoding."""


@dataclass(frozen=True, kw_only=True)
class PendingNotice:
    """A row of `notices`, with its exam's identifiers."""

    id: int
    exam_id: int
    step: str
    created_at: float
    study_uid: str
    accession: str
    patient_id: str
    patient_name: str
    result_directory: str | None  # under data_dir. None while the result is blinded, and after it is deleted


def parse_message(block: bytes, encoding: str = "latin-1") -> hl7.Message:
    """Parse `block`. Latin-1 decodes any byte, which suffices to read the header and to acknowledge."""
    try:
        text = "\r".join(filter(None, re.split(r"[\r\n]+", block.decode(encoding).strip())))
        if not hl7.ishl7(text):
            raise MessageError("send one HL7 v2 message, beginning with MSH, in each block")
        return hl7.parse(text)
    except UnicodeDecodeError:
        raise MessageError("the text is not in the character set that MSH-18 names") from None
    except hl7.ParseException, AssertionError, IndexError:
        raise MessageError("the separators in MSH-1 and MSH-2 are malformed") from None


def get_field(message: hl7.Message, name: str) -> str:
    """Return the first value of a field such as `MSH-10`, or "" if the message lacks it."""
    segment_type, number = name.split("-")
    segment = next((segment for segment in message if _get_segment_type(segment) == segment_type), None)
    return _get_value(message, segment, int(number)) if segment else ""


def extract_reads(block: bytes, settings: Hl7Settings) -> list[NewRead]:
    """Return one read for each exam, reader, role and breast, with the most severe of its values."""
    header = parse_message(block)
    if get_field(header, "MSH-9") != "ORU":
        raise MessageError("only ORU messages are accepted in MSH-9")
    if get_field(header, "MSH-11").upper() not in ("P", ""):
        raise MessageError("MSH-11 must be P (production): training and debugging messages are not stored")
    if (encoding := CHARACTER_SETS.get(get_field(header, "MSH-18").upper())) is None:
        raise MessageError("MSH-18 must be ASCII, UNICODE UTF-8 or a part of 8859")
    message, digest = parse_message(block, encoding), hashlib.sha256(block).hexdigest()
    roles: dict[str, Role] = {
        normalise_name(settings.read_code): "reader",
        normalise_name(settings.consensus_code): "consensus",
    }
    duplicates: defaultdict[NewRead, list[NewRead]] = defaultdict(list)
    for order, observations in _group_orders(message):
        for observation in observations:
            if role := roles.get(normalise_name(_get_value(message, observation, 3))):
                for read in _parse_observation(message, order, observation, role, settings):
                    duplicates[replace(read, opinion="normal", is_correction=False)].append(read)
    if not duplicates:
        raise ReadError(f"no OBX under an OBR has {settings.read_code} or {settings.consensus_code} in OBX-3")
    new_reads = [
        replace(
            key,
            opinion=max((read.opinion for read in group), key=OPINION_SEVERITY.__getitem__),
            is_correction=any(read.is_correction for read in group),
            message_digest=digest,
        )
        for key, group in duplicates.items()
    ]
    # The most severe goes last, so that no correction in the same message replaces it.
    return sorted(new_reads, key=lambda read: OPINION_SEVERITY[read.opinion])


def build_acknowledgement(block: bytes, code: str, reason: str = "") -> bytes:
    """Build the ACK of `block`. `code` is AA (stored), AE (a read is invalid) or AR (the message is rejected)."""
    try:
        message = parse_message(block)
        request_fields = {
            number: get_field(message, f"MSH-{number}").translate(ESCAPES) for number in (3, 4, 10, 11, 12)
        }
    except MessageError:
        request_fields = {}
    control_id = hl7.generate_message_control_id()
    header = _build_header(
        request_fields.get(3, ""), request_fields.get(4, ""), "ACK^R01^ACK", control_id, datetime.now(UTC)
    )
    segments = [
        [*header, request_fields.get(11) or "P", request_fields.get(12) or VERSION],
        ["MSA", code, request_fields.get(10, ""), reason.translate(ESCAPES)],
    ]
    return _join_segments(segments).encode("latin-1", "replace")


def build_next_step_message(
    notice: PendingNotice, result: ResultDocument | None, receiver: Hl7Receiver
) -> tuple[str, bytes]:
    """Return the control ID and the message. Both are identical on every attempt, and contain no reader's opinion."""
    created_at = datetime.fromtimestamp(notice.created_at, UTC)
    control_id = f"{int(notice.created_at):X}-{notice.id}"
    application, facility, patient_id, accession, study_uid = (
        text.translate(ESCAPES)
        for text in (receiver.application, receiver.facility, notice.patient_id, notice.accession, notice.study_uid)
    )
    name = "^".join(part.translate(ESCAPES) for part in notice.patient_name.partition("=")[0].split("^")[:3])
    code = "NEXT_STEP^Next step in screening^L"
    observations = [{2: "CE", 3: code, 5: f"{notice.step}^^L"}, *(_list_result_observations(result) if result else ())]
    header = _build_header(application, facility, "ORU^R01^ORU_R01", control_id, created_at)
    segments = [
        [*header, "P", VERSION, *[""] * 5, "UNICODE UTF-8"],
        _build_segment("PID", {1: "1", 3: patient_id, 5: name}),
        _build_segment(
            "OBR", {1: "1", 3: accession, 4: code, 18: accession, 22: _format_datetime(created_at), 25: "F"}
        ),
        *(
            _build_segment("OBX", {1: str(number), **fields, 11: "F", 14: _format_datetime(created_at)})
            for number, fields in enumerate(observations, start=1)
        ),
        ["ZDS", f"{study_uid}^{APPLICATION}^Application^DICOM"],
    ]
    return control_id, _join_segments(segments).encode()


def _list_result_observations(result: ResultDocument) -> list[dict[int, str]]:
    """Return the OBX fields of each computed value. The codes differ from a read's, so an echo is never a read."""
    values: list[tuple[str, str | None, str | int | None]] = [
        ("CAD_STATUS^CAD analysis status", None, result.status),
        ("CAD_DECISION^CAD decision", None, result.decision),
        ("CAD_BAND^CAD score band", None, result.band),
    ]
    for breast in result.breasts:
        values.append(("CAD_DENSITY^CAD breast density", breast.laterality, breast.density))
        values.append(("CAD_BIRADS^CAD BI-RADS category", breast.laterality, breast.birads))
    return [
        {3: f"{code}^L", 4: laterality or ""}
        | ({2: "NM", 5: str(value)} if code.startswith("CAD_BAND") else {2: "CE", 5: f"{value}^^L"})
        for code, laterality, value in values
        if value is not None
    ]


def _parse_observation(
    message: hl7.Message, order: dict[str, hl7.Segment], observation: hl7.Segment, role: Role, settings: Hl7Settings
) -> Iterator[NewRead]:
    """Yield one read for each repetition of OBX-5."""
    if "OBR" not in order:
        raise ReadError("a read must follow the OBR that names its exam")
    request = order["OBR"]
    result_status = (_get_value(message, observation, 11) or _get_value(message, request, 25)).upper()
    if result_status not in ("", "F", "C"):
        raise ReadError("OBX-11, or else OBR-25, must be F or C: only final and corrected reads count")
    observers = [*filter(None, _get_values(message, observation, 16))] or [_get_value(message, request, 32)]
    partners = [*observers[1:], _get_value(message, request, 33)] if role == "consensus" else [""]
    laterality = _find_laterality(message, request, observation)
    for value in _get_values(message, observation, 5) or [""]:
        if normalise_name(value) not in settings.opinions:
            quoted_value = repr(value) if len(value) <= 3 else "in OBX-5"  # longer text could name the patient
            raise ReadError(f"the value {quoted_value} is not mapped in reading.hl7.opinions")
        yield NewRead(
            observers[0],
            settings.opinions[normalise_name(value)],
            role,
            study_uid=_get_first_value(message, order, ("ZDS-1", "IPC-3")),
            accession=_get_first_value(message, order, settings.accession_fields),
            patient_ids=tuple(filter(None, _get_values(message, order["PID"], 3))) if "PID" in order else (),
            is_correction=result_status == "C",
            agreed_with=partners[0],
            site=laterality or normalise_name(_get_value(message, observation, 4)),
            procedure="" if laterality else normalise_name(_get_value(message, request, 4)),
        )


def _find_laterality(message: hl7.Message, request: hl7.Segment, observation: hl7.Segment) -> str:
    """Return L or R from the first of OBX-4, OBX-20, OBX-3, OBR-46, OBR-15 and OBR-4 that names one breast, or ""."""
    fields = [(observation, 4), (observation, 20), (observation, 3), (request, 46), (request, 15), (request, 4)]
    *_, component_separator, subcomponent_separator = message.separators
    for segment, number in fields:
        components = str(segment[number]).split(component_separator) if number < len(segment) else []
        # The third and sixth parts of a code name its coding system, in which L means "local".
        texts = (
            text
            for index, component in enumerate(components)
            for text in component.split(subcomponent_separator)[:2]
            if index % 3 != 2
        )
        lateralities = {parse_laterality(word) for text in texts for word in re.findall(r"[^\W_]+", text)} - {""}
        if len(lateralities) == 1:
            return lateralities.pop()
    return ""


def _group_orders(message: hl7.Message) -> list[tuple[dict[str, hl7.Segment], list[hl7.Segment]]]:
    """Return each OBR's related segments by type, and its OBX segments. An OBX under no OBR has a group without one."""
    orders: list[tuple[dict[str, hl7.Segment], list[hl7.Segment]]] = [({}, [])]
    context: dict[str, hl7.Segment] = {}
    for segment in message:
        segment_type = _get_segment_type(segment)
        if segment_type in ("PID", "ORC"):
            context = {segment_type: segment} if segment_type == "PID" else context | {segment_type: segment}
            orders.append(({}, []))  # later segments belong to another order, and perhaps another patient
        elif segment_type == "OBR":
            orders.append((context | {segment_type: segment}, []))
            context.pop("ORC", None)
        elif segment_type == "OBX":
            orders[-1][1].append(segment)
        else:
            orders[-1][0].setdefault(segment_type, segment)
    return orders


def _get_first_value(message: hl7.Message, order: dict[str, hl7.Segment], names: tuple[str, ...]) -> str:
    positions = (name.split("-") for name in names)
    values = (_get_value(message, order[segment], int(number)) for segment, number in positions if segment in order)
    return next(filter(None, values), "")


def _get_segment_type(segment: hl7.Segment) -> str:
    return str(segment[0]).strip()


def _get_value(message: hl7.Message, segment: hl7.Segment, number: int) -> str:
    return next(iter(_get_values(message, segment, number)), "")


def _get_values(message: hl7.Message, segment: hl7.Segment, number: int) -> list[str]:
    """Return the first subcomponent of the first component of each repetition. `""` is HL7's null."""
    if number >= len(segment):
        return []
    _, field_separator, repetition, component, subcomponent = message.separators
    unescaped = {"F": field_separator, "R": repetition, "S": component, "T": subcomponent, "E": message.esc}
    # hl7's unescape drops unknown sequences, which could turn one accession number into another.
    sequence = re.compile("{0}([FRSTE]){0}".format(re.escape(message.esc)))
    texts = (
        value.partition(component)[0].partition(subcomponent)[0] for value in str(segment[number]).split(repetition)
    )
    return ["" if text == '""' else sequence.sub(lambda match: unescaped[match[1]], text).strip() for text in texts]


def _build_header(
    application: str, facility: str, message_type: str, control_id: str, created_at: datetime
) -> list[str]:
    timestamp = _format_datetime(created_at)
    return ["MSH", "^~\\&", APPLICATION, "", application, facility, timestamp, "", message_type, control_id]


def _build_segment(segment_type: str, fields: dict[int, str]) -> list[str]:
    return [segment_type, *(fields.get(number, "") for number in range(1, max(fields) + 1))]


def _join_segments(segments: list[list[str]]) -> str:
    return "".join("|".join(segment).rstrip("|") + "\r" for segment in segments)


def _format_datetime(timestamp: datetime) -> str:
    return f"{timestamp:%Y%m%d%H%M%S%z}"
