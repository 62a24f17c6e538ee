"""Read a new file the way that a model's training data was read."""

from pathlib import Path

from fl_experiments.data.dataset import Spec
from fl_experiments.data.files.arrays.files import HDF5, IDX, TEXTS, holds_users
from fl_experiments.data.files.folders import walk
from fl_experiments.data.files.images.pictures import SUFFIXES, find_images
from fl_experiments.data.files.reading import PathLike, existing, read_bytes, suffix_of
from fl_experiments.data.inputs import inputs_of
from fl_experiments.data.magnitude import require_same_magnitude
from fl_experiments.data.rows import Rows, TensorRows
from fl_experiments.data.sources.arrays import read_new_arrays
from fl_experiments.data.sources.images import image_files, read_new_list
from fl_experiments.data.sources.leaf import read_new_users
from fl_experiments.data.sources.masks import images_to_segment
from fl_experiments.data.sources.sequences import read_new_sequences
from fl_experiments.data.sources.series import read_new_series
from fl_experiments.data.sources.table import encode_new, read_new_table
from fl_experiments.data.sources.text import read_new_texts
from fl_experiments.errors import InputError


def read_unseen(path: PathLike, spec: Spec) -> Rows:
    """One row without `y` for each row, sequence, line or image, in order. Any labels in the file are ignored."""
    rows = _read(path, spec)
    require_same_magnitude(spec, rows, path)
    return rows


def _read(path: PathLike, spec: Spec) -> Rows:
    file = existing(path, "The file to predict on")
    source = spec.encoding.get("source", "arrays")
    if inputs := inputs_of(spec):
        takes_one_float_array = len(inputs) == 1 and inputs[0].dtype == "float"
        if not (takes_one_float_array and _holds_arrays(file)):
            alternative = " Or save its transformed inputs as x in an npz file." if takes_one_float_array else ""
            raise InputError(
                "This model was trained on a torch Dataset, whose own code prepared the inputs, so it cannot read "
                f"{file}. Give predict_file such a Dataset in place of the path.{alternative}"
            )
    if source == "table":
        return TensorRows({"x": encode_new(read_new_table(file, spec.encoding), spec.encoding)})
    if source == "sequences":
        return read_new_sequences(file, spec.encoding)
    if source == "series":
        return read_new_series(file, spec)
    if source == "text":
        return read_new_texts(file, spec.encoding)
    if source == "leaf":
        is_leaf = _holds(file, (".json", *HDF5)) or (file.is_file() and b'"user_data"' in read_bytes(file))
        return read_new_users(file, spec) if is_leaf else read_new_texts(file, spec.encoding)
    if source == "images":
        if "image" in spec.encoding and file.is_file() and not _holds(file, (".npz", ".npy", *SUFFIXES)):
            return read_new_list(file, spec)
        if not file.is_dir() and _holds(file, (".npz", ".npy")) and _holds_arrays(file):
            return read_new_arrays(file, spec)
    elif _holds_arrays(file):
        return read_new_arrays(file, spec)
    elif not spec.sequential and _holds(file, (".json", *HDF5)):
        return read_new_users(file, spec)
    # An image gives pixels in [0, 1], which only a model that was trained on such can take.
    takes_pixels = source == "images" or (spec.encoding.get("white", 1) > 1 and not spec.sequential)
    if takes_pixels and (file.is_dir() or _holds(file, SUFFIXES)):
        find = images_to_segment if spec.target == "segmentation" else find_images
        return image_files(find(file), None, spec.shape[1:], spec.shape[0])
    forms = "images, or an npz file" if takes_pixels else "an npz file"
    raise InputError(f"{file} does not fit this model, which takes {forms} whose x has rows of {spec.shape}.")


def _holds_arrays(path: Path) -> bool:
    if path.is_file() and _holds(path, HDF5):
        return not holds_users(path)
    if _holds(path, (".npz", ".npy", ".mat", IDX)):
        return True
    return _holds(path, TEXTS) and not _holds(path, (".json", *HDF5, *SUFFIXES))


def _holds(path: Path, suffixes: tuple[str, ...]) -> bool:
    return any(suffix_of(file.path) in suffixes for file in walk(path))
