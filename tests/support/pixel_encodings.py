"""Equivalent DICOM encodings of one image. Each function modifies a data set from `tests.support.dicom`."""

import imagecodecs
import numpy as np
from pydicom import Dataset, dcmwrite, uid
from pydicom.encaps import encapsulate

from tests.support import dicom

ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels, bits: imagecodecs.jpeg8_encode(
        pixels, lossless=True, predictor=1, bitspersample=bits
    ),
    uid.JPEGLossless: lambda pixels, bits: imagecodecs.jpeg8_encode(
        pixels, lossless=True, predictor=6, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda pixels, _: imagecodecs.jpegls_encode(pixels),
    uid.JPEG2000Lossless: lambda pixels, _: imagecodecs.jpeg2k_encode(pixels, codecformat="J2K", reversible=True),
    uid.HTJ2KLossless: lambda pixels, _: imagecodecs.htj2k_encode(pixels, reversible=True),
    uid.HTJ2KLosslessRPCL: lambda pixels, _: imagecodecs.htj2k_encode(pixels, reversible=True),
}
LOSSY_ENCODERS = {
    uid.JPEGBaseline8Bit: (8, lambda pixels: imagecodecs.jpeg8_encode(pixels, 95)),
    uid.JPEGExtended12Bit: (12, lambda pixels: imagecodecs.jpeg8_encode(pixels, 95, bitspersample=12)),
    uid.JPEGLSNearLossless: (12, lambda pixels: imagecodecs.jpegls_encode(pixels, 3)),
    uid.JPEG2000: (12, lambda pixels: imagecodecs.jpeg2k_encode(pixels, 80, codecformat="JP2")),
    uid.HTJ2K: (12, lambda pixels: imagecodecs.htj2k_encode(pixels, 0.0001)),
}
UNCOMPRESSED_SYNTAXES = (
    uid.ImplicitVRLittleEndian,
    uid.ExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.DeflatedExplicitVRLittleEndian,
)
LOSSLESS_SYNTAXES = (*UNCOMPRESSED_SYNTAXES, uid.RLELossless, *ENCODERS)
OPPOSITE_DIRECTIONS = str.maketrans("APLRHF", "PARLFH")


def set_pixels(dataset, pixels, bits, photometric="MONOCHROME2"):
    dataset.set_pixel_data(np.ascontiguousarray(pixels), photometric, bits, generate_instance_uid=False)
    return dataset


def reorient_pixels(dataset, *, transpose=False, flip_x=False, flip_y=False):
    """Flip or transpose the pixels, and update Patient Orientation to match."""
    pixels, (row_direction, column_direction) = dataset.pixel_array, dataset.PatientOrientation
    if flip_x:
        pixels, row_direction = pixels[:, ::-1], row_direction.translate(OPPOSITE_DIRECTIONS)
    if flip_y:
        pixels, column_direction = pixels[::-1], column_direction.translate(OPPOSITE_DIRECTIONS)
    if transpose:
        pixels, row_direction, column_direction = pixels.T, column_direction, row_direction
        dataset.ImagerPixelSpacing = list(dataset.ImagerPixelSpacing)[::-1]
    dataset.PatientOrientation = [row_direction, column_direction]
    return set_pixels(dataset, pixels, dataset.BitsStored, dataset.PhotometricInterpretation)


def encode_greyscale(dataset, image, *, bits=12, inverted=False, signed=False, voi="window", padded=False):
    """Encode `image` (0 to 1) so that a viewer displays exactly those levels."""
    value_range = 2**bits - 1 - 8 * padded  # padding values are outside the image's range
    min_value = -(2 ** (bits - 1)) if signed else 0
    levels = 1 - image if inverted else image
    dicom.update_attributes(dataset, WindowCenter=None, WindowWidth=None, PresentationLUTShape=None)
    if voi == "sigmoid":
        level = levels.clip(5e-4, 1 - 5e-4)
        levels = 0.5 + np.log(level / (1 - level)) / 16
        dicom.update_attributes(
            dataset,
            VOILUTFunction="SIGMOID",
            WindowCenter=[min_value + value_range / 2, 1],
            WindowWidth=[value_range / 4, 1],
        )
    elif voi == "table":
        levels = levels**0.8
        table = Dataset()
        table.add_new("LUTDescriptor", "SS" if signed else "US", [(value_range + 1) % 2**16, min_value, 16])
        table.add_new(
            "LUTData", "OW", (np.linspace(0, 1, value_range + 1) ** 1.25 * 65535).round().astype("<u2").tobytes()
        )
        dataset.VOILUTSequence = [table]
    elif voi == "rescaled":
        dicom.update_attributes(dataset, RescaleSlope=2, RescaleIntercept=-100, VOILUTFunction="LINEAR_EXACT")
        dicom.update_attributes(dataset, WindowCenter=2 * min_value + value_range - 100, WindowWidth=2 * value_range)
    else:
        dicom.update_attributes(dataset, WindowCenter=min_value + (value_range + 1) / 2, WindowWidth=value_range + 1)
    stored = (levels * value_range).round() + min_value
    if padded:
        stored[image == 0] = min_value + value_range + 5
        for keyword, value in (
            ("PixelPaddingValue", min_value + value_range + 8),
            ("PixelPaddingRangeLimit", min_value + value_range + 2),
        ):
            dataset.add_new(keyword, "SS" if signed else "US", value)
    dtype = f"{'i' if signed else 'u'}{1 if bits <= 8 else 2}"
    return set_pixels(dataset, stored.astype(dtype), bits, "MONOCHROME1" if inverted else "MONOCHROME2")


def compress_pixels(dataset, syntax, stream=None, fragments=1):
    if stream is None:
        pixels = dataset.pixel_array
        bit_pattern = pixels.view(f"u{pixels.itemsize}") & (2**dataset.BitsStored - 1)
        stream = ENCODERS[syntax](
            pixels if syntax in uid.JPEG2000TransferSyntaxes else bit_pattern, 8 * pixels.itemsize
        )
    dataset.PixelData = encapsulate([bytes(stream)], fragments_per_frame=fragments)
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def write_dataset(dataset, path, syntax=None, fragments=1):
    if syntax == uid.RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax in ENCODERS:
        compress_pixels(dataset, syntax, fragments=fragments)
    elif syntax:
        if syntax == uid.ExplicitVRBigEndian:
            word_elements = [table["LUTData"] for table in dataset.get("VOILUTSequence", [])]
            for element in [*word_elements, dataset["PixelData"]] if dataset.BitsAllocated == 16 else word_elements:
                element.value = np.frombuffer(element.value, "u2").byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
    dcmwrite(path, dataset, enforce_file_format=True)
    return path


def write_random_encoding(rng, path, laterality, view, image):
    """Write an upright image in a random encoding. Return a function that maps upright arrays to stored ones."""

    def choose_option(*choices):
        return choices[rng.integers(len(choices))]

    dataset = dicom.create_mammogram(laterality, view, shape=image.shape, ImagerPixelSpacing=[0.2, 0.18])
    laterality_slice = np.s_[:, :: 1 if laterality == "L" else -1]
    bits = choose_option(8, 10, 12, 14, 16)
    voi = choose_option("window", "rescaled", "table", *["sigmoid"] * (bits > 10))
    encode_greyscale(
        dataset,
        image[laterality_slice],
        bits=bits,
        voi=voi,
        **{name: choose_option(True, False) for name in ("inverted", "signed", "padded")},
    )
    transpose, flip_x, flip_y = (choose_option(True, False) for _ in range(3))
    reorient_pixels(dataset, transpose=transpose, flip_x=flip_x, flip_y=flip_y)
    if old_scheme := choose_option(None, "SRT", "SNM3"):
        dataset.ViewCodeSequence = [
            dicom.create_code_item({"CC": "R-10242", "MLO": "R-10226"}[view], "view", old_scheme)
        ]
    charset, name = choose_option(
        ("ISO_IR 100", "Müller^Zoë"), ("ISO_IR 192", "王^小東"), (["", "ISO 2022 IR 87"], "Yamada=山田")
    )
    dicom.update_attributes(dataset, SpecificCharacterSet=charset, PatientName=name)
    write_dataset(dataset, path, choose_option(*LOSSLESS_SYNTAXES), fragments=choose_option(1, 3))

    def to_stored(upright):
        flipped = upright[laterality_slice][:: -1 if flip_y else 1, :: -1 if flip_x else 1]
        return flipped.T if transpose else flipped

    return to_stored
