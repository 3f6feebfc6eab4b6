"""Run `mammocad serve` as a subprocess for the demonstration, and send it images as a modality does."""

import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml
from pydicom import Dataset, dcmread
from pydicom.uid import UID, ImplicitVRLittleEndian
from pynetdicom import build_context
from pynetdicom.association import Association
from sqlalchemy import select

from node.config.delivery import Destination
from node.config.loader import load_config
from node.console import accounts
from node.demo import archive
from node.exams.status import get_node_status
from node.images import read_header
from node.network.client import DicomClient
from node.network.store_result import StoreStatus, UnreachableError, parse_store_status
from node.store.database import open_database
from node.store.states import ExamState
from node.store.tables.exams import objects, revisions
from sr_templates.catalogue import OBJECT_NAMES

POLL_INTERVAL_SECONDS = 0.1
INACTIVITY_TIMEOUT_SECONDS = 600.0  # since the last log line
PENDING_STATES = (ExamState.RECEIVING, ExamState.QUEUED, ExamState.DELIVERING)


class DemoError(Exception):
    """The demonstration cannot continue. The message is one line for the user."""


@dataclass(frozen=True)
class StoredReport:
    directory: Path  # in the node's data_dir; holds result.json and overview.png
    object_uids: dict[str, str]  # file name -> SOP Instance UID


@contextmanager
def run_demo_node(archive_port: int) -> Iterator[DemoNode]:
    """Run a node in a temporary directory, which is deleted on exit with its copies of the images."""
    with (
        TemporaryDirectory(prefix="mammocad-node-") as directory,
        closing(DemoNode(Path(directory), archive_port)) as node,
    ):
        yield node


class DemoNode:
    def __init__(self, work_directory: Path, archive_port: int) -> None:
        listen_port, console_port = _find_free_ports(2)
        destination = {"host": archive.LOOPBACK, "port": archive_port, "ae_title": archive.AE_TITLE}
        settings = {
            "listen": {"port": listen_port},
            "console": {"port": console_port},
            "exams": {"settle_seconds": 1, "incomplete_seconds": 4},
            "workers": {"count": 1, "nice": 0},
            "storage": {"min_free_mb": 100},
            "destinations": [destination | {"objects": list(OBJECT_NAMES)}],
        }
        config_file, self._log_path = work_directory / "config.yaml", work_directory / "node.log"
        config_file.write_text(yaml.safe_dump(settings))
        self.config = load_config(config_file)
        with self._log_path.open("wb") as log:
            command = [sys.executable, "-P", "-m", "node", "serve", "--config", str(config_file)]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def send_study(self, paths: Sequence[Path]) -> None:
        """Store the files of one study over one association, each in its own transfer syntax."""
        listen = self.config.listen
        client = DicomClient("DEMO-MODALITY", Destination(host=listen.host, port=listen.port, ae_title=listen.ae_title))
        contexts = {(header.sop_class_uid, _get_transfer_syntax(header.dataset)) for header in map(read_header, paths)}
        self._wait_until(lambda: b'"node started"' in self._log_path.read_bytes(), "the node to start")
        try:
            with client.open_association([build_context(*context) for context in sorted(contexts)]) as association:
                for path in paths:
                    _send_image(association, path)
        except UnreachableError as error:
            raise DemoError(error) from None

    def wait_for_reports(self) -> list[StoredReport]:
        """Wait until no exam is pending, and return the current revisions."""
        self._wait_until(lambda: not any(exam["state"] in PENDING_STATES for exam in self._list_exams()), "the results")
        if undelivered := [exam for exam in self._list_exams() if exam["state"] != ExamState.DELIVERED]:
            raise DemoError(f"an exam is {undelivered[0]['state']}: {undelivered[0]['note']}")
        query = select(revisions.c.folder, objects.c.file, objects.c.sop_instance_uid).join(objects)
        query = query.where(revisions.c.superseded_at.is_(None)).order_by(objects.c.id)
        object_uids: dict[str, dict[str, str]] = {}
        with closing(open_database(self.config.data_dir)) as database, database.begin_read() as db:
            for directory, file, uid in db.execute(query):
                object_uids.setdefault(directory, {})[Path(file).name] = uid
        return [StoredReport(self.config.data_dir / directory, uids) for directory, uids in object_uids.items()]

    def create_account(self, name: str, role: accounts.UserRole) -> str:
        """Create a console account, and return its random password."""
        password = secrets.token_urlsafe(12)
        password_hash = accounts.hash_password(password)
        with closing(open_database(self.config.data_dir)) as database, database.begin_write() as db:
            accounts.add_user(db, name, role, password_hash, "demo")
        return password

    def wait_for_exit(self) -> None:
        self._process.wait()

    def _list_exams(self) -> list[dict[str, str]]:
        exams: list[dict[str, str]] = get_node_status(self.config.data_dir, limit=sys.maxsize)["exams"]
        return exams

    def _wait_until(self, condition: Callable[[], bool], description: str) -> None:
        while not condition():
            if self._process.poll() is not None:
                last_log_line = self._log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise DemoError(f"the node exited with status {self._process.returncode}: {last_log_line}")
            if time.time() > self._log_path.stat().st_mtime + INACTIVITY_TIMEOUT_SECONDS:
                raise DemoError(f"timed out after {INACTIVITY_TIMEOUT_SECONDS:g} s waiting for {description}")
            time.sleep(POLL_INTERVAL_SECONDS)


def _get_transfer_syntax(image: Dataset) -> UID:
    return UID(image.file_meta.get("TransferSyntaxUID") or ImplicitVRLittleEndian)


def _send_image(association: Association, path: Path) -> None:
    try:
        image = dcmread(path, force=True)
        image.file_meta.TransferSyntaxUID = _get_transfer_syntax(image)
        response = association.send_c_store(image)
    except Exception as error:  # noqa: BLE001 - pydicom raises many exception types on malformed input
        raise DemoError(f"{path} cannot be sent: {error}. `mammocad analyse` reports on damaged files too") from None
    if "Status" not in response:
        raise DemoError(f"the node sent no C-STORE response for {path}")
    result = parse_store_status(response.Status, image.SOPClassUID, str(response.get("ErrorComment", "")))
    if result.status != StoreStatus.STORED:
        raise DemoError(f"the node refused {path}: {result}")


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as sockets:
        return [
            sockets.enter_context(socket.create_server((archive.LOOPBACK, 0))).getsockname()[1] for _ in range(count)
        ]
