import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from rllib_masked_trading.data.reading.formats import delimited, sources, tables
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def bar(month, close=None):
    return f"date,close\n2024-{month:02}-15,{close or month}\n".encode()


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def closes(source):
    return {symbol: list(rows["close"]) for symbol, rows in load_bars(source).groupby("symbol")}


PACKED = {
    "X.csv.gz": gzip.compress(bar(1)),
    "X.CSV.BZ2": bz2.compress(bar(1)),
    "X.csv.xz": lzma.compress(bar(1)),
    "X.csv.zst": pa.compress(bar(1), "zstd", asbytes=True),
    "a.zip": zipped({"X.csv": bar(1), "X.txt": "a report", "__MACOSX/._X.csv": b"\0"}),
    "X.parquet": pd.DataFrame({"close": [1]}, pd.to_datetime(["2024-01-15"])).to_parquet(),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_files_load_whole_and_are_refused_cut_short(write, name):
    assert closes(write(PACKED[name], name)) == {"X": [1]}
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        load_bars(write(PACKED[name][:-9], name))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["AAPL.csv", "BRK-B.csv"], {"AAPL": [1], "BRK-B": [2]}),
        (["2002.csv", "2330.csv"], {"2002": [1], "2330": [2]}),
        (["aapl.us.txt", "mar.us.txt"], {"aapl.us": [1], "mar.us": [2]}),
        (["ETHBTC-1h-2024-01.csv", "ETHBTC-1h-2024-02.csv"], {"ETHBTC": [1, 2]}),
        (["DAT_ASCII_EURUSD_M1_2023.csv", "DAT_MT_EURUSD_M1_202401.csv"], {"EURUSD": [1, 2]}),
        (["A_202401.csv", "A_202402.csv", "B_202401.csv"], {"A": [1, 2], "B": [3]}),
        (["A/2024-01.csv", "A/2024-02.csv"], {"A": [1, 2]}),
        (["A/jan.csv", "A/feb.csv"], {"A": [1, 2]}),
        (["A/2024/01.csv", "A/2024/02.csv", "B/2024/01.csv"], {"A": [1, 2], "B": [3]}),
        (["A/daily.csv", "B/daily.csv"], {"A": [1], "B": [2]}),
        (["2023/A.csv", "2024/A.csv"], {"A": [1, 2]}),
        (["symbol=A/x.csv", "symbol=A/y.csv"], {"A": [1, 2]}),
    ],
)
def test_a_folder_takes_symbols_from_its_names(write, tmp_path, names, expected):
    for month, name in enumerate(names, 1):
        write(bar(month), f"my [files]/{name}")
    write(b"\0", "my [files]/.DS_Store")
    write("# Notes", "my [files]/README.md")
    assert closes(tmp_path / "my [files]") == expected


def test_globs_and_uris(write, tmp_path):
    for month, name in enumerate(["A.csv", "AB.csv", "deep/C.csv"], 1):
        write(bar(month), name)
    uri = tmp_path.as_uri()
    assert closes(tmp_path / "?.csv") == closes(f"{uri}/A.csv?option=1") == {"A": [1]}
    assert closes(tmp_path / "*.csv") == closes(f"{uri}/*.csv") == {"A": [1], "AB": [2]}
    assert closes(tmp_path / "**/*.csv") == closes(f"{uri}/**/*.csv") == closes(uri)
    assert list(closes(uri)) == ["A", "AB", "C"]


@pytest.mark.slow
def test_s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        address = "{}:{}".format(*server.get_host_and_port())
        session = boto3.Session("key", "secret", region_name="us-east-1")
        client = session.client("s3", endpoint_url=f"http://{address}")
        client.create_bucket(Bucket="market")
        client.put_object(Bucket="market", Key="bars/A.csv.gz", Body=gzip.compress(bar(1)))
        client.put_object(Bucket="market", Key="bars/X.parquet", Body=PACKED["X.parquet"])
        uri = (
            f"s3://key:secret@market/{{}}?endpoint_override={address}&scheme=http&region=us-east-1"
        )
        assert closes(uri.format("bars")) == {"A": [1], "X": [1]}
        assert closes(uri.format("bars/*.gz")) == {"A": [1]}
        with pytest.raises(UserError, match=r"^s3://market/none\.csv: no such file"):
            load_bars(uri.format("none.csv"))
    finally:
        server.stop()


def test_a_conflict_between_files_names_both(write, tmp_path):
    write(bar(1), "A_2023.csv")
    write(bar(1, close=7), "A_2024.csv")
    with pytest.raises(UserError, match=r"A_2024.csv, row 2: conflicting .*A_2023.csv, row 2"):
        load_bars(tmp_path)


def test_a_folder_says_each_thing_a_few_times(write, tmp_path):
    for month, name in enumerate("uvwxyz", 1):
        write(bar(month), f"{name}.csv")
        write("", f"{name}-empty.csv")
    notes = load_bars(tmp_path).attrs["notes"]
    assert sum("since it is empty" in note for note in notes) == 3
    assert any("(3 more like this)" in note for note in notes)
    assert list(load_bars(tmp_path, symbol="X")["close"]) == [1, 2, 3, 4, 5, 6]


def test_files_that_each_go_on_from_another_are_asked_about(write, tmp_path):
    for month, name in enumerate(["old", "new"], 1):
        write(bar(month, close=100 + month), f"{name}.csv")
    with pytest.raises(UserError, match=r"data\.symbol; if not.* data\.symbols"):
        load_bars(tmp_path)
    assert load_bars(tmp_path, symbol="X")["symbol"].nunique() == 1
    assert load_bars(tmp_path, symbols=["old", "new"])["symbol"].nunique() == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("none.csv", "no such file"),
        ("empty", "holds no CSV or Parquet"),
        ("bars.xlsx", "not a workbook.*save it as CSV"),
        ("bars.xls", "save it as CSV"),
        ("sample:dow", "use sample:sp500"),
        ("nonsense://bucket/bars", "cannot read"),
        ("http://127.0.0.1/bars.csv", "download the file"),
    ],
)
def test_sources_that_cannot_be_read(write, tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    write("PK", "bars.xlsx")
    write("", "bars.xls")
    write("", "empty/notes.md")
    with pytest.raises(UserError, match=message):
        load_bars(source)


def test_limits(write, monkeypatch):
    with pytest.raises(UserError, match="line over the limit"):
        load_bars(write(gzip.compress(bar(1) + b"9" * (2 << 20)), "long.csv.gz"))
    with pytest.raises(UserError, match="10,000 columns"):
        load_bars(write("date,close" + ",x" * 10_000))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 5000)
    with pytest.raises(UserError, match="GiB a file"):
        load_bars(write(gzip.compress(bar(1) * 500), "large.csv.gz"))
    monkeypatch.setattr(tables, "MAX_BARS", 2)
    with pytest.raises(UserError, match="limit of 2 rows"):
        load_bars(write(bar(1) * 2))
    with pytest.raises(UserError, match="limit of 2 rows"):  # before its bad row is reached
        load_bars(write(bar(1) * 100 + b"1,2,3,4,5\n"))


def test_rows_keep_their_numbers_across_chunks(write, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 20)
    rows = [f"2024-01-{day:02},{day}\n" for day in range(1, 8)]
    assert closes(write("date,close\n" + "".join(rows))) == {"bars": [1, 2, 3, 4, 5, 6, 7]}
    with pytest.raises(UserError, match="row 10: close is 0"):
        load_bars(write("date,close\n" + "".join(rows) + "\n2024-01-09,0,\n"))


@pytest.mark.parametrize("name", ["sp500", "nasdaq"])
def test_samples(name):
    frame = load_bars(f"sample:{name}")
    assert (len(frame), frame["symbol"][0]) == (5031, name)
    assert frame["timestamp"].dt.date.astype(str).iloc[[0, -1]].tolist() == [
        "1999-01-04",
        "2018-12-31",
    ]


def test_a_source_is_relative_to_its_experiment(write, tmp_path):
    folder = write(bar(1), "run [1]/A.csv").parent
    for source in ("A.csv", "*.csv", "../run [1]"):
        assert closes(DataSettings(source=source).relative_to(folder).source) == {"A": [1]}
    assert DataSettings(source="sample:sp500").relative_to(tmp_path).source == "sample:sp500"
