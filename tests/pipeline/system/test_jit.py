import numba
import pytest

from pipeline.system.jit import kernel


def double(number):
    return 2 * number


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[: len(whole) // 2], lambda whole: bytes(len(whole))],
    ids=["empty", "cut short", "zeros"],
)
def test_a_damaged_cache_file_is_compiled_again_and_replaced(tmp_path, suffix, damage):
    kernel("i8(i8)")(double)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert kernel("i8(i8)")(double)(3) == 6
    loaded = kernel("i8(i8)")(double)
    assert (loaded(4), loaded.stats.cache_hits.total()) == (8, 1)


def test_an_error_in_a_kernel_is_not_taken_for_a_damaged_cache():
    with pytest.raises(numba.TypingError):
        kernel("i8(none)")(double)
