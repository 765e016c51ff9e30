"""Examples as people hold them: in tables, data sets and files of any depth."""

import io
import json

import numpy as np
import pandas
import pytest
from cases import examples_in
from PIL import Image

from jdsim import compare

pytestmark = pytest.mark.filterwarnings("ignore:passed over titles")
TEXTS = [f'Ana said "no", {i} times; then left.' for i in range(9)]
TEXTS += ["NA", "Two\n\nparagraphs.", "See the figure in a.png"]
FRAME = pandas.DataFrame(
    {
        "uid": [f"a{i}" for i in range(12)],
        "review": TEXTS,
        "mood": ["good", "bad"] * 6,
        "stars": 3.5,
    }
)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 5, 6, 3), np.uint8)


def written(path, text):
    path.write_text(text, encoding="utf-8", newline="")
    return path


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", FRAME.to_csv(index=False)),
        ("index.csv", FRAME.to_csv()),
        ("bare.csv", FRAME[["review", "stars"]].to_csv(index=False, header=False)),
        ("alone.csv", FRAME.review.rename("text").to_csv(index=False)),
        ("numbered.csv", pandas.DataFrame(TEXTS).to_csv()),
        (
            "excel.CSV",
            "\ufeffsep=;\r\n" + FRAME.to_csv(sep=";", decimal=",", lineterminator="\r\n"),
        ),
        ("titled.csv", "Reviews of 2024,,,\n" + FRAME.to_csv(index=False) + ",,,\n"),
        (
            "under.csv",
            "Reviews,\n,\n" + FRAME[["review", "stars"]].to_csv(index=False, header=False),
        ),
        ("tabs.tsv", FRAME.to_csv(sep="\t", index=False)),
        ("lines.jsonl", FRAME.to_json(orient="records", lines=True)),
        ("column.tsv", FRAME.review.rename("text").to_csv(sep="\t", index=False)),
        ("columns.json", FRAME.to_json()),
        ("list.json", json.dumps(FRAME.to_dict("records"))),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_the_only_column_that_fits(tmp_path, name, text):
    assert examples_in(written(tmp_path / name, text)) == TEXTS


def test_a_column_by_name_or_position(tmp_path):
    pairs = pandas.DataFrame({"en": TEXTS, "es": TEXTS[::-1], "score": 2.5})
    named = written(tmp_path / "named.csv", pairs.to_csv(index=False))
    bare = written(tmp_path / "bare.csv", pairs.to_csv(index=False, header=False))
    for data, column in [(pairs, "es"), (named, "es"), (named, 1), (bare, 1), (bare, "1")]:
        assert examples_in(data, column=column) == TEXTS[::-1]
    assert examples_in(pairs.en) == TEXTS
    with pytest.raises(ValueError, match=r"--column.* 0 \(text\), 1 \(text\), 2 \(numbers\)"):
        examples_in(bare)
    for column in ("fr", "score"):
        with pytest.raises(ValueError, match=f"no column '{column}'.* 'en'"):
            examples_in(named, column=column)


def test_quotes_in_a_tsv_file_that_quotes_nothing(tmp_path):
    lines = ['"Stop, she said.', '"Why" he asked.', "It was late."] * 4
    path = written(tmp_path / "a.tsv", "".join(f"{line}\t1\n" for line in lines))
    assert examples_in(path) == lines


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "text\nIt was late.\nWell, it was.\nSo we left.", "line 3 has 2 cells"),
        ("a.csv", 'text,label\n"It was late,1\nSo we left.,0', "a quote is amiss"),
        ("a.csv", "animal\ncat\ndog", "could be a header or an example.*column="),
        ("a.csv", "text,label\nIt was late.,1\n,0", "row 2 of the column 'text' .* is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "It was late.,n/a\nSo we left it.,1", "could be a header or an example"),
        ("a.csv", "Left,Right\ntext,score\nIt was late.,1", "line 2 is a second header"),
        ("a.tsv", "text,label\nIt was late.,1\nSo we left.,0", "no tabs.*name it .csv"),
        ("a.jsonl", '{"text": "It was late."}\n{"text": null}', "row 2 .* is empty"),
        ("a.jsonl", '{"text": "It was', "cannot read .*a.jsonl"),
    ],
)
def test_tables_that_are_refused(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        examples_in(written(tmp_path / name, text))


def test_images_in_a_table_or_beside_it(tmp_path):
    pytest.importorskip("pyarrow")
    names = [f"{i}.png" for i in range(12)]
    for name, pixels in zip(names, PIXELS, strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    table = pandas.DataFrame({"file_name": names, "label": ["cat", "dog"] * 6})
    table.to_csv(tmp_path / "a.csv")
    stored = [{"bytes": encoded(pixels), "path": "gone.png"} for pixels in PIXELS]
    table.assign(file_name=stored).to_parquet(tmp_path / "a.parquet")
    in_memory = pandas.DataFrame({"pixels": list(PIXELS)})
    for data in (tmp_path / "a.csv", tmp_path / "a.parquet", in_memory):
        np.testing.assert_array_equal(examples_in(data), PIXELS)
    with pytest.raises(ValueError, match="image in row 1 of the column 'image'"):
        examples_in(pandas.DataFrame({"image": [b"no image"] * 10}))


@pytest.mark.slow
def test_a_hugging_face_data_set():
    datasets, soundfile = map(pytest.importorskip, ["datasets", "soundfile"])
    wave = np.sin(np.arange(800, dtype=np.float32))
    soundfile.write(file := io.BytesIO(), wave, 16_000, "FLOAT", format="WAV")
    columns = {"image": list(map(Image.fromarray, PIXELS)), "caption": TEXTS, "label": range(12)}
    columns["audio"] = [{"bytes": file.getvalue(), "path": None}] * 12
    data = datasets.Dataset.from_dict({name: list(cells) for name, cells in columns.items()})
    data = data.select(rows := list(range(11, 0, -1)))
    with pytest.raises(TypeError, match="streaming data set"):
        compare("a", "b", data.to_iterable_dataset())
    assert examples_in(data.select_columns(["caption", "label"])) == [TEXTS[i] for i in rows]
    np.testing.assert_array_equal(examples_in(data, column="image"), PIXELS[rows])
    np.testing.assert_allclose(examples_in(data, column="audio")[0], wave, atol=1e-6)


def test_rows_come_from_every_stretch_and_every_turn():
    data = [f"{'en' if i % 2 else 'es'} {i}" for i in range(1000)]
    chosen = examples_in(data, rows=100)
    numbers = np.array([int(line[3:]) for line in chosen])
    np.testing.assert_array_equal(numbers // 10, np.arange(100))
    assert len(set(numbers % 10)) == 10
    assert 35 < sum(line.startswith("en") for line in chosen) < 65
    assert examples_in(data, rows=100) == chosen != examples_in(data, rows=100, seed=1)


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [("png", np.uint16, 4095), ("png", np.uint16, 65535), ("tif", np.int32, 255)],
)
def test_deep_images_keep_their_levels_and_their_brightness(tmp_path, suffix, dtype, white):
    grey = np.arange(256).reshape(16, 16)
    for name, levels in enumerate([grey, grey // 16] * 5):
        deep = np.round(levels * white / 255).astype(dtype)
        Image.fromarray(deep).save(tmp_path / f"{name}.{suffix}")
    np.testing.assert_array_equal(np.array(examples_in(tmp_path))[..., 0], [grey, grey // 16] * 5)


def test_the_scale_of_deep_images_does_not_depend_on_which_are_chosen():
    images = [Image.fromarray(np.full((2, 2), level, np.uint16)) for level in [1000] * 19 + [4095]]
    firsts = {np.max(examples_in(images, rows=10, seed=seed)[0]) for seed in range(8)}
    assert firsts == {round(255 * 1000 / 4095)}


def test_images_whose_white_is_unknown():
    with pytest.raises(ValueError, match="white is unknown"):
        examples_in([Image.fromarray(np.full((2, 2), -1000, np.int32))] * 10)
