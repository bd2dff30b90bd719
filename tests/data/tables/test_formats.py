"""Log formats, folders of them, and cells as other programs write them."""

import gzip
import uuid
import zipfile

import numpy as np
import pandas as pd
import pytest

import safe_rl as srl
from safe_rl.data.tables import formats

SPEC = srl.ReturnSpec(1, (0, 1))
RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "episode": [f"{i:04}" for i in range(300)],
        "obs": RNG.normal(size=300),
        "action": RNG.integers(2, size=300),
        "reward": RNG.integers(2, size=300),
        "action_prob": 0.5,
        "new": 0.5,
    }
)


def write(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in path.suffixes:
        frame.to_parquet(path, index=False)
    elif {".jsonl", ".ndjson"} & set(path.suffixes):
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False, sep="\t" if ".tsv" in path.suffixes else ",")
    return path


def read(source, **options):
    return srl.read_episodes(source, **{"spec": SPEC} | options)


def from_text(tmp_path, text, **options):
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    return read(tmp_path / "log.csv", **options)


def in_memory_and_in_shards(folder, **options):
    for load in (srl.read_episodes, srl.Shards):
        yield lambda load=load: srl.hcope("new", load(folder, spec=SPEC, **options))


@pytest.mark.parametrize(
    "name", ["a.csv.gz", "a.csv.zip", "a.tsv.zip", "a.jsonl", "a.ndjson", "a.jsonl.gz", "a.parquet"]
)
def test_every_format_gives_the_same_episodes(name, tmp_path):
    data = read(write(LOG, tmp_path / name))
    assert data.fingerprint == read(LOG).fingerprint
    np.testing.assert_allclose(data.observations, LOG.obs, atol=1e-9)


def test_a_zip_is_judged_by_the_one_file_in_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w") as archive:
        archive.writestr("export/log.csv", LOG.to_csv(index=False))
        archive.writestr("__MACOSX/export/._log.csv", "x")
    assert len(read(tmp_path / "Archive.zip")) == 300
    with zipfile.ZipFile(tmp_path / "Archive.zip", "a") as archive:
        archive.writestr("more.csv", "x")
    with pytest.raises(ValueError, match="a file of its own"):
        read(tmp_path / "Archive.zip")
    LOG.to_csv(tmp_path / "bare.zip")
    with pytest.raises(ValueError, match="in a zip needs its suffix"):
        read(tmp_path / "bare.zip")
    with pytest.raises(ValueError, match="does not exist"):
        read(tmp_path / "missing.zip")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.zip", "a.jsonl.gz"])
def test_a_cut_download_is_called_damaged(name, tmp_path):
    path = write(LOG, tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        read(path)


@pytest.mark.parametrize("body", [b"1,0.5\n" * 5000, b"1," + b"5" * 500_000], ids=["long", "wide"])
def test_compressed_files_past_the_limit_are_not_parsed(body, tmp_path, monkeypatch):
    text = b"reward,action_prob\n" + body
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(text) + gzip.compress(b""))
    with zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("b.csv", text)
    monkeypatch.delattr(formats, "read")
    for name in ("a.csv.gz", "b.zip"):
        with pytest.raises(ValueError, match="past the limit"):
            read(tmp_path / name, max_rows=1000)


def test_a_folder_is_read_whole_or_refused(tmp_path):
    for index, name in enumerate(["a.csv", "b.csv.zip", "c.jsonl.gz"]):
        write(LOG[100 * index : 100 * index + 100], tmp_path / name)
    for name in ("README.txt", "report.html", "_SUCCESS"):
        (tmp_path / name).write_text("notes")
    srl.TabularPolicy.from_probs([[0.5, 0.5]]).save(tmp_path / "certified_policy.zip")
    assert [bound().episodes for bound in in_memory_and_in_shards(tmp_path)] == [300, 300]
    (tmp_path / "d.avro").write_text("more episodes")
    for bound in in_memory_and_in_shards(tmp_path):
        with pytest.raises(ValueError, match=r"d\.avro is not a log in a known format"):
            bound()


def test_partitions_give_their_columns_and_may_be_empty(tmp_path):
    LOG.assign(site="a b").to_parquet(tmp_path, partition_cols=["site", "reward"], index=False)
    for name in ("0.parquet", "1.parquet"):  # Dask gives an empty partition no types
        write(pd.DataFrame(columns=["episode", "obs"]), tmp_path / name)
    data = read(tmp_path)
    assert (data.fingerprint, set(data.columns["site"])) == (read(LOG).fingerprint, {"a b"})
    for bound in in_memory_and_in_shards(tmp_path):
        assert bound().lower == pytest.approx(srl.hcope("new", read(LOG)).lower)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_lists_become_arrays_and_records_and_bytes_are_left_out(name, tmp_path):
    pictures = RNG.integers(9, size=(300, 2, 3))
    frame = LOG.assign(obs=pictures.tolist(), tags=[[1] * (i % 3) for i in range(300)])
    frame["context"] = [{"country": "DE"}] * 300
    if name == "a.parquet":
        frame["episode"] = [uuid.UUID(bytes=RNG.bytes(16)).bytes for _ in range(300)]
        frame["blob"], frame["blobs"] = b"\xff\x00", [[b"\xff"]] * 300
    data = read(write(frame, tmp_path / name))
    np.testing.assert_array_equal(data.observations, pictures)
    assert (len(data), list(data.columns)) == (300, ["new"])
    with pytest.raises(ValueError, match="'tags' holds lists of unequal length"):
        read(tmp_path / name, columns={"obs": "tags"})


def test_long_ids_stay_apart_or_are_refused(tmp_path):
    frame = LOG.assign(episode=2**62 + np.arange(300))
    write(frame[:100], tmp_path / "a.jsonl")
    write(frame[100:200].astype({"episode": "uint64"}), tmp_path / "b.parquet")
    write(frame[200:], tmp_path / "c.csv")
    assert read(tmp_path).fingerprint == read(frame).fingerprint
    for ids in (frame.episode * 1.0, "4.61169E+18"):
        with pytest.raises(ValueError, match="lost digits"):
            read(frame.assign(episode=ids))
    with pytest.raises(ValueError, match="takes one column"):
        read(frame, columns={"episode": ["episode", "action"]})


@pytest.mark.parametrize("column", ["reward", "obs_1", "new_log_prob"])
def test_dots_beside_decimal_commas_are_not_guessed_at(column, tmp_path):
    frame = pd.DataFrame({"reward": "-1", "obs_0": "1", "obs_1": "1", "new_log_prob": "-1"}, [0, 1])
    frame[column] = ["-950", "-1.250"]
    text = frame.assign(action_prob="0,5").to_csv(index=False, sep=";")
    options = {"spec": srl.ReturnSpec(1, (-5000, 0)), "sep": ";", "decimal": ","}
    with pytest.raises(ValueError, match=f"row 3, column '{column}'.*--thousands"):
        srl.hcope("new_log_prob", from_text(tmp_path, text, **options))
    data = from_text(tmp_path, text, thousands=".", **options)
    assert min(data.rewards[1], data.observations[1, 1], data.columns["new_log_prob"][1]) == -1250


def test_only_groups_of_three_are_thousands(tmp_path):
    text = "reward;action_prob\n1.250,5;0.5\n3;0.25\n"
    data = from_text(
        tmp_path, text, spec=srl.ReturnSpec(1, (0, 5000)), sep=";", decimal=",", thousands="."
    )
    assert (list(data.rewards), list(np.exp(data.log_probs))) == ([1250.5, 3], [0.5, 0.25])


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize(
    ("cell", "advice"),
    [("50%", "fraction"), ("high", "not a number"), ("12:30", "not a number"), ("", "missing")],
)
def test_the_advice_fits_the_cell(cell, advice, decimal, tmp_path):
    text = f"reward;action_prob\n1;0{decimal}5\n1;{cell}\n"
    with pytest.raises(ValueError, match=f"row 3.*{advice}") as error:
        from_text(tmp_path, text, sep=";", decimal=decimal)
    assert "decimal comma" not in str(error.value)


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["7", "007"], ["7", "007"]),
        (["001", "002"], ["001", "002"]),
        (["true", "false"], ["true", "false"]),
        (["TRUE", "FALSE"], [True, False]),
        (["5.0", "6.0"], ["5", "6"]),
        (["0.50", "2"], [0.5, 2.0]),
    ],
)
def test_labels_are_matched_as_written(cells, labels, tmp_path):
    text = "action,reward,action_prob\n" + "".join(f"{cell},1,0.5\n" for cell in cells)
    assert list(from_text(tmp_path, text, action_labels=labels).actions) == [0, 1]


def test_two_spellings_never_become_one_action(tmp_path):
    text = "action,reward,action_prob\n7,1,0.5\n007,1,0.5\n"
    assert list(from_text(tmp_path, text).actions) == ["7", "007"]
    with pytest.raises(ValueError, match="'007' is not among"):
        from_text(tmp_path, text, action_labels=["7", "8"])


def test_json_lines_are_named_in_errors(tmp_path):
    good = '{"reward": 1, "action_prob": 0.5}\n\n'
    for last, message in (
        ('{"reward": 1, "act', "line 3 is not"),
        ('{"reward": 1}', "row 3.*missing"),
    ):
        (tmp_path / "log.jsonl").write_text(good + last)
        with pytest.raises(ValueError, match=message):
            read(tmp_path / "log.jsonl")
