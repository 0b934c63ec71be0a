"""The readers of tables and class directories, which accept what no specific reader detects."""

from visionkit.datasets.formats import discovery
from visionkit.datasets.formats.listing import ImageListing, TooFewClassesError
from visionkit.datasets.formats.manifests import list_manifest
from visionkit.datasets.formats.source import DataSource, contains_markers
from visionkit.datasets.formats.unused_files import describe_unread_files
from visionkit.errors import DataError
from visionkit.registry import register

# The keys of the CSV and JSON-MIN exports, and those of the JSON export.
_LABEL_STUDIO_MARKERS = ((b"annotation_id", b"annotator", b"lead_time"), (b'"from_name"', b'"annotations"'))


@register("format", "table")
class TableReader:
    """A table of images and labels, or a directory that is labelled by the tables or lists inside it."""

    def detect(self, source: DataSource) -> bool:
        return source.path.is_file() or discovery.list_table_images(source) is not None

    def read(self, source: DataSource) -> ImageListing:
        if source.path.is_file():
            return list_manifest(source.path, source.options, source.root)
        if (listing := discovery.list_table_images(source)) is None:
            message = f"No table in {source.path} labels its images. Select a column with --label."
            raise DataError(" ".join([message, *discovery.find_tables(source)[1]]))
        return listing


@register("format", "label_studio")
class LabelStudioReader(TableReader):
    """Label Studio's CSV, JSON-MIN or JSON export, saved next to the images."""

    def detect(self, source: DataSource) -> bool:
        paths = discovery.find_dataset_files(source, ".csv", ".tsv", ".json")
        has_export = any(
            contains_markers(path, markers) for path in paths for markers in _LABEL_STUDIO_MARKERS
        )
        return has_export and super().detect(source)


@register("format", "directory")
class DirectoryReader:
    """One directory for each class, or file names that begin with the class."""

    def detect(self, source: DataSource) -> bool:
        return source.path.is_dir()

    def read(self, source: DataSource) -> ImageListing:
        if not source.path.is_dir():
            raise DataError(f"The format 'directory' requires a directory or an archive; got {source.path}.")
        try:
            return discovery.list_directory_images(source)
        except TooFewClassesError as error:
            raise TooFewClassesError(f"{error}{describe_unread_files(source)}") from None
