"""The loaders on small files in the publishers' layouts, and on a server that holds them."""

import functools
import http.server
import io
import shutil
import threading

import numpy as np
import pandas
import pooch
import pytest
from cases import patches
from PIL import Image

from jdsim import datasets

PIXELS = patches(10, 32).reshape(10, 32, 32, 3).astype(np.uint8)
LABELS = np.arange(10) % 3
CSV = 'Kot śpi.,"Кошка, ""спит"".",4.5\nNA,b,0\n'


def assert_images(actual, rows=slice(None)):
    assert actual.images.dtype == np.uint8
    np.testing.assert_array_equal(actual.images, PIXELS[rows])
    np.testing.assert_array_equal(actual.labels, LABELS[rows])


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


@pytest.fixture
def folder(tmp_path):
    """All four data sets, as they are once unpacked."""
    root = tmp_path / "data"
    for name in ("cifar-10-batches-bin", "CIFAR-10-C", "sketch/hot dog"):
        (root / name).mkdir(parents=True)
    records = [
        bytes([c]) + a.transpose(2, 0, 1).tobytes() for a, c in zip(PIXELS, LABELS, strict=True)
    ]
    for i in range(5):
        path = root / f"cifar-10-batches-bin/data_batch_{i + 1}.bin"
        path.write_bytes(b"".join(records[2 * i : 2 * i + 2]))
    np.save(root / "CIFAR-10-C/fog.npy", PIXELS)
    np.save(root / "CIFAR-10-C/labels.npy", LABELS.astype(np.uint8))
    for i, pixels in enumerate(PIXELS):
        (root / f"sketch/hot dog/{i}.png").write_bytes(
            png(np.pad(pixels, [(4, 4), (0, 0), (0, 0)]))
        )
    lines = (f"sketch/hot dog/{i}.png {label}\n" for i, label in enumerate(LABELS))
    (root / "sketch_test.txt").write_text("".join(lines))
    (root / "stsb-pl-test.csv").write_text(CSV, encoding="utf-8")
    return root


def check_all(folder):
    assert_images(datasets.cifar10("train", folder))
    assert_images(datasets.cifar10_c("fog", 2, folder), slice(2, 4))
    assert_images(datasets.domainnet("sketch", folder=folder, size=32, limit=5), slice(0, 10, 2))
    first, second, scores = datasets.stsb("pl", folder=folder)
    assert (first, second, list(scores)) == (["Kot śpi.", "NA"], ['Кошка, "спит".', "b"], [4.5, 0])


def test_from_a_folder(folder):
    check_all(folder)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The folder of a local server that stands for every publisher."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            output.write(source.read(5 if "-en-" in self.path else -1))

        def log_message(self, *args):
            pass

    (root := tmp_path / "site").mkdir()
    with http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=root)
    ) as site:

        def from_here(url, *arguments, retrieve=pooch.retrieve):
            name = url.rsplit("/", 1)[1]
            return retrieve(f"http://127.0.0.1:{site.server_port}/{name}", *arguments)

        monkeypatch.setattr(pooch, "retrieve", from_here)
        monkeypatch.setattr(datasets.downloads, "CHECKSUMS", {"stsb-ru-test.csv": "0" * 64})
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=site.serve_forever).start()
        yield root
        site.shutdown()


def test_from_the_publishers_once(folder, published):
    shutil.make_archive(published / "cifar-10-binary", "gztar", folder, "cifar-10-batches-bin")
    shutil.make_archive(published / "CIFAR-10-C", "tar", folder, "CIFAR-10-C")
    shutil.make_archive(published / "sketch", "zip", folder, "sketch")
    shutil.copy(folder / "sketch_test.txt", published)
    shutil.copy(folder / "stsb-pl-test.csv", published)
    check_all(None)
    shutil.rmtree(published)
    check_all(None)


def test_a_failed_download_is_explained_and_not_kept(published, tmp_path):
    (published / "stsb-en-test.csv").write_text("a,b,1.5\n")
    (published / "cifar-10-binary.tar.gz").write_text("<html>")
    (published / "stsb-ru-test.csv").write_text("a,b,1.5\n")
    for load in (
        datasets.cifar10,
        *(functools.partial(datasets.stsb, a) for a in ("en", "es", "ru")),
    ):
        with pytest.raises(OSError, match=r"cannot download http.*folder="):
            load()
    assert not list((tmp_path / "cache/jdsim/datasets").iterdir())


def test_parquet(tmp_path):
    pytest.importorskip("pyarrow")
    encoded = [{"bytes": png(pixels), "path": None} for pixels in PIXELS]
    pandas.DataFrame({"img": encoded, "label": LABELS}).to_parquet(tmp_path / "test-00000.parquet")
    assert_images(datasets.cifar10("test", tmp_path))

    (tmp_path / "pacs").mkdir()
    names = np.array(["dog", "elephant", "giraffe"])[LABELS]
    table = {
        "image": encoded,
        "label": names,
        "domain": ["photo"] * 7 + ["sketch"] + ["cartoon"] * 2,
    }
    pandas.DataFrame(table).to_parquet(tmp_path / "pacs/all.parquet")
    assert_images(datasets.pacs("photo", tmp_path / "pacs", size=32), slice(7))
    assert_images(datasets.pacs("cartoon", tmp_path / "pacs", size=32), slice(8, 10))


def test_csv_as_windows_saves_it(folder):
    (folder / "stsb-pl-test.csv").write_bytes(
        f"{CSV},,\n".replace("\n", "\r\n").encode("utf-8-sig")
    )
    check_all(folder)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("stsb-pl-test.csv", CSV.encode("utf-16")),
        ("stsb-pl-test.csv", b"a;b;4,5\n"),
        ("stsb-pl-test.csv", b"first,second,score\na,b,1\n"),
        ("stsb-pl-test.csv", b'a,b,1\n"cut off'),
        ("stsb-pl-test.csv", b""),
        ("cifar-10-batches-bin/data_batch_2.bin", bytes(3000)),
        ("cifar-10-batches-bin/data_batch_2.bin", b""),
        ("cifar-10-batches-bin/data_batch_2.bin", None),
        ("CIFAR-10-C/fog.npy", b"\x93NUMPY"),
        ("CIFAR-10-C/labels.npy", None),
        ("sketch_test.txt", b"sketch/a.png\n"),
        ("sketch_test.txt", b""),
        ("sketch/hot dog/2.png", b"\x89PNG"),
    ],
    ids=range(13),
)
def test_a_bad_file_is_named(folder, file, content):
    (folder / file).unlink() if content is None else (folder / file).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=file.split("/")[-1]):
        check_all(folder)


def test_bad_arguments(folder):
    with pytest.raises(FileNotFoundError, match="absent is not a folder"):
        datasets.cifar10("test", folder / "absent")
    with pytest.raises(ValueError, match="severity is 0"):
        datasets.cifar10_c("fog", 0, folder)
    with pytest.raises(ValueError, match="smaller size"):
        datasets.domainnet("sketch", folder=folder, size=10**6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.slow
def test_corruptions_are_seeded_and_grow_with_severity():
    pytest.importorskip("imagecorruptions")
    for name in datasets.CORRUPTIONS:
        mild, harsh, again = (datasets.corrupt(PIXELS, name, severity) for severity in (1, 5, 5))
        np.testing.assert_array_equal(harsh, again)
        changes = [abs(images.astype(int) - PIXELS).mean() for images in (mild, harsh)]
        assert 0 < changes[0] < changes[1], name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_image_that_spatter_misses_stays_as_it_was():
    pytest.importorskip("imagecorruptions")
    grey = np.full((300, 32, 32, 3), 100, np.uint8)
    spattered = datasets.corrupt(grey, "spatter", 1)
    assert spattered.min() >= 99
    assert (spattered == grey).all((1, 2, 3)).any()
