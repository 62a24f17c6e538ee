"""Formats that a source does not read: what each is, and how to read or convert it."""

from pathlib import Path

from fl_experiments.data.files.reading import suffix_of
from fl_experiments.errors import InputError

_SAVE = "Load it in Python, and save a table with DataFrame.to_csv or arrays with numpy.savez(file, x=x, y=y)."
_UNSUPPORTED = {
    (".pkl", ".pickle", ".p", ".joblib"): ("a Python pickle", _SAVE),
    (".pt", ".pth"): ("a PyTorch file", "Load it with torch.load, and save it with numpy.savez(file, x=x, y=y)."),
    (".rds", ".rda", ".rdata"): ("an R data file", "Load it in R, and save it with write.csv."),
    (".dta",): ("a Stata file", "Convert it with pandas.read_stata(file).to_csv(new_file)."),
    (".sav",): ("an SPSS file", "Convert it with pandas.read_spss(file).to_csv(new_file)."),
    (".sas7bdat", ".xpt"): ("a SAS file", "Convert it with pandas.read_sas(file).to_csv(new_file)."),
    (".feather",): ("a Feather file", "Convert it with pandas.read_feather(file).to_parquet(new_file)."),
    (".arrow",): ("an Arrow file", "If save_to_disk wrote it, use data=hf with the folder that was saved."),
    (".sqlite", ".sqlite3", ".db"): ("a database", "Export a table with pandas.read_sql(...).to_csv(new_file)."),
    (".tfrecord", ".tfrecords"): ("a TFRecord file", _SAVE),
    (".nii", ".dcm", ".nc", ".wav", ".mp4"): ("a scan or a recording", _SAVE),
    (".zip", ".tar", ".tgz", ".7z", ".rar"): ("an archive", "Unpack it, and name the file or folder that it holds."),
}
_READ_BY = {
    (".npz", ".npy", ".mat"): ("a file of arrays", ("arrays", "sequences")),
    (".h5", ".hdf5", ".hdf"): ("an HDF5 file", ("arrays", "leaf")),
    (".json",): ("a JSON file", ("table", "leaf")),
    (".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods", ".arff"): ("a table", ("table",)),
    (".csv", ".tsv"): ("a table", ("table", "arrays")),
    (".svm", ".libsvm", ".svmlight"): ("a LIBSVM file", ("table",)),
    (".ts",): ("a file of time series", ("sequences", "table")),
}


def refuse_other_format(path: Path, source: str) -> None:
    """Refuse a file whose extension is that of a format which `data=source` does not read."""
    suffix = suffix_of(path)
    for suffixes, (what, advice) in _UNSUPPORTED.items():
        if suffix in suffixes:
            raise InputError(f"{path} is {what}, which is not supported. {advice}")
    for suffixes, (what, sources) in _READ_BY.items():
        if suffix in suffixes and source not in sources:
            raise InputError(f"{path} is {what}, which this source does not read. Use data={sources[0]}.")
