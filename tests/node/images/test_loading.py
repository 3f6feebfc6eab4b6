import zlib

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

from algorithms.mammogram import MAX_PIXEL_VALUE
from node.images import UnusableImageError, compute_pixel_checksum, read_header, read_mammogram
from node.images.decoding import TRANSFER_SYNTAXES, compute_checksum, decode_pixels
from node.images.loading import load_screening_view
from tests.support import dicom, pixel_encodings, requirements
from tests.support.peers import run_dcmtk

SHAPE = (400, 320)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


def write_and_load_levels(dataset, path, syntax=None):
    return read_mammogram(pixel_encodings.write_dataset(dataset, path, syntax)).pixels / MAX_PIXEL_VALUE


def read_screening_view(path):
    header = read_header(path)
    return load_screening_view(header, decode_pixels(header))


@pytest.mark.parametrize("seed", range(80))
def test_loaded_image_is_independent_of_its_encoding(seed, path):
    rng = np.random.default_rng(seed)
    laterality, view = dicom.STANDARD_VIEWS[seed % 4]
    image = dicom.create_breast_image(view, mass_at=(0.4, 0.35))
    to_stored = pixel_encodings.write_random_encoding(rng, path, laterality, view, image)

    mammogram = read_screening_view(path)

    assert (mammogram.laterality, mammogram.projection) == (laterality, view)
    assert mammogram.frame.pixel_mm == (0.18, 0.2)
    assert np.abs(mammogram.pixels / MAX_PIXEL_VALUE - image).max() < 0.004
    row, column = rng.integers(SHAPE)
    marked = np.zeros(SHAPE, bool)
    marked[row, column] = True
    expected = np.argwhere(to_stored(marked))[0, ::-1] + 0.5
    assert mammogram.frame.to_stored([(column + 0.5) * 0.18, (row + 0.5) * 0.2]) == pytest.approx(expected)


@pytest.mark.parametrize("transform", [{"flip_x": True}, {"flip_y": True}, {"flip_x": True, "transpose": True}])
@pytest.mark.parametrize("orientation", [None, "", ["?", "?"]])
def test_missing_orientation_is_inferred_from_pixels(transform, orientation, path):
    dataset = dicom.update_attributes(
        pixel_encodings.reorient_pixels(dicom.create_mammogram("R", "MLO"), **transform), PatientOrientation=orientation
    )
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image("MLO", laterality="R")).max() < 0.001


@pytest.mark.parametrize("orientation", [["P", "R"], ["R", "P"]])
def test_pixels_override_a_contradictory_orientation(orientation, path):
    dataset = dicom.create_mammogram("L", "CC", PatientOrientation=orientation)
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).max() < 0.001


def test_upside_down_mlo_is_flipped_despite_its_header(path):
    dataset = dicom.update_attributes(
        pixel_encodings.reorient_pixels(dicom.create_mammogram("L", "MLO"), flip_y=True), PatientOrientation=["A", "FR"]
    )
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image("MLO")).max() < 0.001


def test_padding_behind_the_chest_wall_does_not_flip_the_image(path):
    image = np.pad(dicom.create_breast_image(), ((0, 0), (300, 0)))
    assert (
        np.abs(
            write_and_load_levels(pixel_encodings.encode_greyscale(dicom.create_mammogram(), image), path) - image
        ).max()
        < 0.001
    )


def test_crop_uses_header_orientation_and_is_rejected_for_screening(path):
    crop = dicom.create_breast_image(mass_at=(0.4, 0.5))[140:260, 70:190]
    dataset = pixel_encodings.encode_greyscale(dicom.create_mammogram("R"), crop)
    assert np.abs(write_and_load_levels(dataset, path) - crop[:, ::-1]).max() < 0.001
    with pytest.raises(UnusableImageError, match="does not show a breast"):
        read_screening_view(path)


@pytest.mark.parametrize(
    "window",
    [(None, None), (2048, 0), (30000, 100), (10, 10), (32768, 65536 * 4)],
    ids=["absent", "no width", "all black", "all white", "far too wide"],
)
def test_unusable_window_falls_back_to_the_pixel_range(window, path):
    dataset = dicom.create_mammogram(
        view="MLO", BitsStored=16, HighBit=15, WindowCenter=window[0], WindowWidth=window[1]
    )
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image("MLO")).max() < 0.001


def test_modality_lut_is_applied_before_the_window(path):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 16])
    table.add_new("LUTData", "US", [value // 2 for value in range(4096)])
    dataset = dicom.create_mammogram(ModalityLUTSequence=[table], WindowCenter=1024, WindowWidth=2048)
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).max() < 0.001


def test_padding_value_absent_from_the_border_is_ignored(path):
    dataset = dicom.create_mammogram()
    dataset.add_new("PixelPaddingValue", "US", int(dataset.pixel_array[200, 100]))
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).max() < 0.001


def test_out_of_range_padding_value_is_ignored(path):
    dataset = dicom.create_mammogram()
    dataset.add_new("PixelPaddingValue", "FD", 1e300)
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).max() < 0.001


def test_overlay_in_unused_bits_is_masked(path):
    dataset = dicom.create_mammogram()
    pixels = dataset.pixel_array.copy()
    pixels[100:120] |= 0x8000
    dataset.PixelData = pixels.tobytes()
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).max() < 0.001


def test_a_data_set_without_preamble_or_file_meta_loads(path):
    dataset = dicom.create_mammogram()
    del dataset.file_meta
    dataset.save_as(path, implicit_vr=True)
    assert np.abs(read_mammogram(path).pixels / MAX_PIXEL_VALUE - dicom.create_breast_image()).max() < 0.001


@pytest.mark.parametrize("syntax", pixel_encodings.LOSSY_ENCODERS, ids=lambda syntax: syntax.keyword)
def test_lossy_syntaxes_decode_within_tolerance(syntax, path):
    bits, encode = pixel_encodings.LOSSY_ENCODERS[syntax]
    dataset = pixel_encodings.encode_greyscale(dicom.create_mammogram(), dicom.create_breast_image(), bits=bits)
    pixel_encodings.compress_pixels(dataset, syntax, encode(dataset.pixel_array))
    assert np.abs(write_and_load_levels(dataset, path) - dicom.create_breast_image()).mean() < 0.005


def test_every_syntax_that_is_accepted_is_tested():
    assert set(TRANSFER_SYNTAXES) == {*pixel_encodings.LOSSLESS_SYNTAXES, *pixel_encodings.LOSSY_ENCODERS}


@pytest.mark.parametrize(
    "command", ["dcmcjpeg +e1", "dcmcjpeg +el", "dcmcjpls", "dcmcrle", "dcmconv +tb", "dcmconv +td"]
)
def test_dcmtk_transcoding_preserves_the_checksum(command, tmp_path):
    original, changed = dicom.save_datasets(
        [dicom.create_mammogram(), dicom.create_mammogram(mass_at=(0.4, 0.5))], tmp_path
    )
    run_dcmtk(*command.split(), original, tmp_path / "transcoded")
    checksums = [compute_pixel_checksum(read_header(path)) for path in (original, tmp_path / "transcoded", changed)]
    assert checksums[0] == checksums[1] != checksums[2]


@pytest.mark.parametrize("syntax", pixel_encodings.LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_truncated_file_is_rejected(syntax, path):
    data = pixel_encodings.write_dataset(dicom.create_mammogram(), path, syntax).read_bytes()
    path.write_bytes(data[: len(data) * 2 // 3])
    assert read_header(path).is_truncated
    with pytest.raises(UnusableImageError, match="truncated"):
        read_mammogram(path)


@pytest.mark.parametrize("syntax", pixel_encodings.ENCODERS, ids=lambda syntax: syntax.keyword)
def test_truncated_codestream_in_a_complete_file_is_rejected(syntax, path):
    dataset = dicom.create_mammogram()
    stream = pixel_encodings.ENCODERS[syntax](dataset.pixel_array, 12)
    with pytest.raises(UnusableImageError, match="truncated"):
        write_and_load_levels(pixel_encodings.compress_pixels(dataset, syntax, stream[: len(stream) // 2]), path)


@pytest.mark.parametrize("precision", [12, 16])
@pytest.mark.parametrize("corruption", ["overwritten", "ended early"])
def test_corrupt_lossless_jpeg_is_rejected(precision, corruption, path):
    dataset = dicom.create_mammogram()
    stream = bytearray(pixel_encodings.ENCODERS[uid.JPEGLosslessSV1](dataset.pixel_array, precision))
    middle = len(stream) // 2
    stream[middle : middle + 40 if corruption == "overwritten" else -2] = bytes(range(100, 140))
    pixel_encodings.write_dataset(pixel_encodings.compress_pixels(dataset, uid.JPEGLosslessSV1, stream), path)
    with pytest.raises(UnusableImageError, match="corrupt"):
        read_screening_view(path)


def test_unraisable_htj2k_decoder_error_rejects_the_image(path):
    dataset = dicom.create_mammogram()
    stream = bytearray(pixel_encodings.ENCODERS[uid.HTJ2KLossless](dataset.pixel_array, 12))
    middle = len(stream) // 2
    stream[middle : middle + 8000] = b"\xfe" * 8000
    with pytest.raises(UnusableImageError, match="corrupt"):
        write_and_load_levels(pixel_encodings.compress_pixels(dataset, uid.HTJ2KLossless, stream), path)


def test_stored_command_set_is_skipped(path):
    data = pixel_encodings.write_dataset(dicom.create_mammogram(), path).read_bytes()
    start = 144 + int.from_bytes(data[140:144], "little")
    path.write_bytes(data[:start] + b"\0\0\0\x01\x02\0\0\0\x01\0" + data[start:])
    assert read_mammogram(path).laterality == "L"


def test_codestream_larger_than_the_header_shape_is_not_decoded(path):
    dataset = dicom.create_mammogram()
    stream = pixel_encodings.ENCODERS[uid.JPEGLSLossless](dataset.pixel_array, 12)
    size = (400).to_bytes(2) + (320).to_bytes(2)
    frame = stream.index(b"\xff\xf7")
    pixel_encodings.compress_pixels(
        dataset, uid.JPEGLSLossless, stream[:frame] + stream[frame:].replace(size, b"\xff" * 4, 1)
    )
    with pytest.raises(UnusableImageError, match="another size"):
        write_and_load_levels(dataset, path)


@pytest.mark.parametrize(
    ("attributes", "expected_reason"),
    [
        ({"Columns": 300}, "longer than its rows and columns"),
        ({"Rows": 500}, "truncated"),
        ({"PixelData": None}, "no pixel data"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "not a greyscale image"),
        ({"BitsAllocated": 32}, "8 or 16 bits"),
        ({"NumberOfFrames": 2}, "single frames"),
    ],
)
def test_pixel_data_inconsistent_with_the_header_is_rejected(attributes, expected_reason, path):
    with pytest.raises(UnusableImageError, match=expected_reason):
        write_and_load_levels(dicom.create_mammogram(**attributes), path)


@pytest.mark.parametrize("relationship", ["LIN", "LOG"])
def test_processed_raw_image_has_black_air_and_a_bright_mass(relationship, path):
    image = dicom.create_breast_image(mass_at=(0.4, 0.5))
    counts = np.random.default_rng(0).poisson(14000 * np.exp(-5 * image))
    stored = counts if relationship == "LIN" else np.log(counts) * 1500
    dataset = dicom.create_mammogram(PixelIntensityRelationship=relationship, PixelIntensityRelationshipSign=1)
    dicom.update_attributes(dataset, SOPClassUID=uid.DigitalMammographyXRayImageStorageForProcessing, WindowCenter=None)
    pixel_encodings.write_dataset(
        pixel_encodings.set_pixels(dataset, stored.astype(np.uint16), 14, "MONOCHROME1"), path
    )

    pixels = read_screening_view(path).pixels / MAX_PIXEL_VALUE

    assert pixels[image == 0].mean() < 0.01
    assert 0.3 < np.median(pixels[image > 0]) < 0.55
    assert pixels[195:205, 123:133].mean() > 0.8


@pytest.mark.parametrize("file", ["ge-r-cc.dcm", "monochrome1/r-cc.dcm"])
def test_vendor_images_load_upright_with_black_air(file):
    pixels = read_screening_view(requirements.require_test_data(f"vendor/{file}")).pixels[::8, ::8] / MAX_PIXEL_VALUE
    rows, columns = pixels.shape
    assert np.median(pixels[rows // 3 : rows // 2, : columns // 10]) > 0.1
    assert np.median(pixels[:, columns // 2 :]) < 0.01


def test_8_bit_corpus_pixels_are_scaled_to_16_bits():
    path = requirements.require_test_data("corpus/cbis/00001/00001_LEFT_CC.dcm")
    assert np.array_equal(read_screening_view(path).pixels, dcmread(path).pixel_array.astype(np.uint16) * 257)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), SHAPE])
def test_checksum_is_the_zlib_crc_that_existing_databases_store(shape):
    pixels = np.random.default_rng(0).integers(0, 2**16, shape, np.uint16)
    assert compute_checksum(pixels) == f"{shape[0]}x{shape[1]}-{zlib.crc32(pixels.tobytes()):08x}"
