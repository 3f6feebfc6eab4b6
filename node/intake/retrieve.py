"""Retrieving a study from an archive, into the running node or into a directory."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom.filereader import read_file_meta_info

from node.config.loader import Config, ListenSettings, Sender
from node.exams.retrieval import has_study, record_study_request
from node.network.client import DicomClient
from node.network.find_scu import StudyMatch, is_uid
from node.network.negotiation import has_address
from node.network.retrieve_scu import RetrieveError, get_image_series, move_image_series, move_study
from node.network.storage_server import StorageServer
from node.store.database import Database
from node.store.files import INCOMING_DIRECTORY, create_directory, move_file_durably
from node.store.incoming_file import CANNOT_UNDERSTAND, OUT_OF_RESOURCES, CStoreError, IncomingFile

log = logging.getLogger(__name__)


def retrieve_to_node(client: DicomClient, database: Database, study: StudyMatch) -> int:
    """Move `study` to the node's DICOM port, and return the count of instances sent."""
    _validate_uid(study)
    record_study_request(database, study.uid)  # otherwise an old study would be ignored as a prior
    instance_count = move_study(client, study)
    if not has_study(database, study.uid):
        raise RetrieveError(f"no object was received. Does the archive map {client.ae_title} to another host?")
    return instance_count


class StudyDirectory:
    """Stores studies as `root/STUDY_UID/*.dcm`. A study's directory appears only when it is complete.

    It is also the StorageHandler of its C-MOVE destination.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._partial_directory: Path | None = None
        self._store_error: CStoreError | None = None
        self._move_destination: str | None = None
        self._archive_host = ""
        create_directory(root)

    def has_study(self, study: StudyMatch) -> bool:
        return is_uid(study.uid) and (self.root / study.uid).exists()

    def retrieve_study(self, client: DicomClient, study: StudyMatch) -> int:
        """Use C-MOVE inside `run_move_destination`, otherwise C-GET. Return the image count. Raises OSError."""
        _validate_uid(study)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.root) as temporary_directory:
            create_directory(Path(temporary_directory, INCOMING_DIRECTORY))
            directory = self._partial_directory = Path(temporary_directory, study.uid)
            try:
                if self._move_destination:
                    sent_count = move_image_series(client, study, self._move_destination)
                else:
                    sent_count = get_image_series(client, study, self.create_incoming_file, self.handle_store)
            finally:
                error, self._store_error, self._partial_directory = self._store_error, None, None
                if error and error.status == OUT_OF_RESOURCES:  # the next study would fail too
                    raise OSError(str(error))
                if error:
                    raise RetrieveError(str(error))
            file_count = len(list(directory.glob("*.dcm")))
            if file_count < max(sent_count, 1):
                reason = f"{file_count} of {sent_count} images were received" if sent_count else "it has no images"
                raise RetrieveError(reason)
            directory.rename(self.root / study.uid)
        return file_count

    @contextmanager
    def run_move_destination(self, listen: ListenSettings, archive_host: str) -> Iterator[None]:
        """Receive images from `archive_host` on `listen`, for an archive without C-GET. Raises OSError."""
        self._move_destination, self._archive_host = listen.ae_title, archive_host
        try:
            server = StorageServer(Config().model_copy(update={"listen": listen}), self, lambda _: None)
            with server.serve_associations():
                yield
        finally:
            self._move_destination = None

    def find_sender(self, ae_title: str, address: str) -> Sender | None:
        is_expected = has_address(self._archive_host, address)
        return Sender.model_construct(ae_title=ae_title, host=address) if is_expected else None

    def create_incoming_file(self) -> IncomingFile:
        if self._partial_directory is None:
            raise ConnectionAbortedError("no retrieval is in progress")
        return IncomingFile(self._partial_directory.parent, min_free_mb=0)

    def handle_rejection(self, reason: str) -> None:
        log.warning("association rejected: %s", reason)

    def handle_echo(self, sender: Sender) -> None:
        """Nothing is recorded."""

    def handle_store(self, file: IncomingFile | None, sender: Sender | None = None) -> None:
        directory = self._partial_directory
        if file is None or directory is None:
            raise CStoreError(CANNOT_UNDERSTAND, "the request has no data set, or no retrieval is in progress")
        try:
            path = file.get_completed_path()
            uid = str(read_file_meta_info(path).MediaStorageSOPInstanceUID)
            stem = uid if is_uid(uid) else hashlib.sha256(uid.encode()).hexdigest()
            move_file_durably(path, directory / f"{stem}.dcm")
        except CStoreError as error:
            self._store_error = error
            raise
        except OSError as error:
            self._store_error = CStoreError(OUT_OF_RESOURCES, f"cannot store: {error.strerror}")
            raise self._store_error from error


def _validate_uid(study: StudyMatch) -> None:
    if not is_uid(study.uid):
        raise RetrieveError("the archive returned no valid Study Instance UID for it")
