"""The reader of `.npz` files. The images are extracted into the cache like those of an archive."""

from visionkit.datasets.formats.archives import MAX_FILE_COUNT, MAX_UNPACKED_BYTES, unpack_archive
from visionkit.datasets.formats.listing import ImageListing, format_quoted_names
from visionkit.datasets.formats.npz_files import NpzFile, parse_key
from visionkit.datasets.formats.path_labels import parse_table_split
from visionkit.datasets.formats.source import DataSource
from visionkit.datasets.formats.typed_tables import Shard, list_shards
from visionkit.datasets.tabular.cell_values import disambiguate_names
from visionkit.errors import DataError
from visionkit.registry import register


@register("format", "npz")
class NpzReader:
    """A NumPy `.npz` file of image and label arrays, as MedMNIST and Keras provide."""

    def detect(self, source: DataSource) -> bool:
        is_requested = source.path.is_file() or source.options.format
        return bool(source.find_files(".npz") and (is_requested or len(source.images) < 2))

    def read(self, source: DataSource) -> ImageListing:
        files = [NpzFile(path) for path in source.find_files(".npz")]
        # Several files form one dataset only if each is a different split, as in `train.npz` and `test.npz`.
        file_splits = [parse_table_split(file.path.name) if len(files) > 1 else None for file in files]
        if len(files) > 1 and len(set(file_splits) - {None}) < len(files):
            names = format_quoted_names(source.format_path(file.path) for file in files)
            raise DataError(f"{source.path} has multiple .npz files: {names}. Pass one of them.")
        shards = [
            shard
            for file, split in zip(files, file_splits, strict=True)
            for shard in _read_shards(file, split)
        ]
        classes = files[0].read_class_names()
        if any(file.read_class_names() not in (None, classes) for file in files[1:]):
            raise DataError(f"The .npz files in {source.path} declare different classes.")
        class_names = {"label": disambiguate_names(classes)} if classes else {}
        name = " and ".join(file.path.name for file in files)
        return list_shards(shards, class_names, name, source.root, source.options)


def _read_shards(file: NpzFile, file_split: str | None) -> list[Shard]:
    splits = {parse_key(key)[1] for key in file.image_keys}
    if not splits or len(splits) < len(file.image_keys):
        raise DataError(
            f"{file.path} must have one image array for each split, such as 'x_train' with 'y_train', or "
            f"'images' with 'labels'. {file.describe_keys()}"
        )
    image_count = sum(map(file.get_image_count, file.image_keys))
    size_bytes = sum(map(file.get_size, file.image_keys))
    if image_count > MAX_FILE_COUNT or size_bytes > MAX_UNPACKED_BYTES:
        raise DataError(
            f"{file.path} has {image_count:,} images of {size_bytes / 1e9:.1f} GB in total; the limits are "
            f"{MAX_FILE_COUNT:,} and {MAX_UNPACKED_BYTES / 1e9:.0f} GB. Save the images as files."
        )
    columns = {key: file.read_columns(key) for key in file.image_keys}
    if not any(columns.values()):
        raise DataError(
            f"{file.path} has no label array, such as 'y_train' or 'labels'. {file.describe_keys()}"
        )
    directory = unpack_archive(file.path)
    shards = []
    for key in file.image_keys:
        paths = sorted((directory / key).glob("*"), key=lambda path: int(path.stem))
        shards.append(Shard(f"{file.path.name}, {key}", parse_key(key)[1] or file_split, paths, columns[key]))
    return shards
