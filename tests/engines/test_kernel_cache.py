"""Whatever has become of the kernels' cache on disk, a kernel runs."""

import errno
import types

import pytest

numba = pytest.importorskip("numba")

from numba.core.caching import IndexDataCacheFile  # noqa: E402

from fl_experiments.engines.stacked.kernels.compiled import vectors  # noqa: E402


def doubled(number):
    return 2 * number


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Makes the kernel as a new process would, with its cache in the test's folder."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(vectors, "KERNELS", [])
    return lambda: vectors.kernel(types.FunctionType(doubled.__code__, globals()))


def disk_is_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_short_is_replaced(fresh_kernel, tmp_path, suffix, kept):
    fresh_kernel()(1)
    [file] = tmp_path.rglob(f"*.{suffix}")
    content = file.read_bytes()
    file.write_bytes(content[: int(kept * len(content))])
    assert fresh_kernel()(2) == 4

    later = fresh_kernel()
    assert later(3) == 6
    assert later.stats.cache_hits


def test_a_full_disk_costs_only_the_compiling(fresh_kernel, tmp_path, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(IndexDataCacheFile, "_open_for_write", disk_is_full)
        assert fresh_kernel()(2) == 4

    fresh_kernel()(1)
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", disk_is_full)
    assert fresh_kernel()(3) == 6
