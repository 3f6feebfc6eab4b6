"""Resource limits on input files. Each is well above what real modalities send."""

MIB = 2**20

MAX_FILE_BYTES = 4096 * MIB  # tomosynthesis volumes reach 3 GB
MAX_INFLATED_BYTES = 256 * MIB  # of a single-frame file; a multi-frame file has MAX_FILE_BYTES
MAX_HEADER_BYTES = 32 * MIB
MAX_HEADER_ELEMENTS = 100_000
MAX_NESTING_DEPTH = 32
MAX_PIXELS = 64_000_000  # film scanned at 0.042 mm has 39 million
MAX_PADDING_BYTES = MIB  # after the last pixel
MAX_IMAGES_PER_EXAM = 1000  # some modalities send each tomosynthesis slice as an image
MAX_SLICES = 500  # of one volume: 25 cm at 0.5 mm
MAX_SEARCH_VOXELS = 400_000_000  # of one volume at about 0.2 mm, which is in memory during its search
MAX_ANALYSED_IMAGES = 32
MAX_ANALYSED_PIXELS = 256_000_000  # of one exam, since its views are in memory together
MAX_DECODING_SECONDS = 60
