import pytest
from pydicom import Dataset
from pynetdicom import build_context

from node.config.delivery import Destination
from node.demo import node_process
from node.network.client import DicomClient
from tests.support import dicom
from tests.support.scripted_servers import ScriptedArchive


def test_refused_image_is_reported_with_the_error_comment(tmp_path):
    response = Dataset()
    response.Status, response.ErrorComment = 0xA700, "cannot store: disk full"
    image = dicom.create_exam(seed=1)[0]
    image.save_as(path := tmp_path / "image.dcm", enforce_file_format=True)
    contexts = [build_context(image.SOPClassUID, image.file_meta.TransferSyntaxUID)]
    with (
        ScriptedArchive(lambda _: response) as archive,
        DicomClient("MODALITY", Destination(**archive.get_destination())).open_association(contexts) as association,
        pytest.raises(node_process.DemoError, match=r"0xA700.*cannot store: disk full"),
    ):
        node_process._send_image(association, path)
