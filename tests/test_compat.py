import gzip
import io
import os
import random
import tarfile

import pytest
import webdataset

import shardflow as sf
from tests.conftest import require
from tests.support.data import numbered_tars, tar_bytes
from tests.support.minio import ROOT
from tests.support.ranks import python


@pytest.mark.parametrize("version", [webdataset.__version__, "0.2.86"])
def test_unchanged_scripts_give_the_same_samples(tmp_path, minio, version):
    environment, folder = dict(os.environ), numbered_tars(tmp_path / "data", [10, 15, 5])
    if version != webdataset.__version__:
        environment["PYTHONPATH"] = str(ROOT / f".cache/webdataset-{version}")
        require(os.path.isdir(environment["PYTHONPATH"]), f"`make test` installs webdataset {version}")
    (folder / "001.tar").write_bytes(gzip.compress((folder / "001.tar").read_bytes()))
    (tmp_path / "cut.tar").write_bytes(tar_bytes([(f"{i}.txt", b"x") for i in range(3)], tarfile.GNU_FORMAT)[:2048])
    sources = [f"{root}/{{000..002}}.tar" for root in (folder, minio.upload(folder))]
    result = python(
        "-m", "tests.support.webdataset_script", *sources, minio.endpoint, tmp_path / "cut.tar", env=environment
    )
    assert result.stdout.strip() == version


def test_an_unknown_version_is_refused(monkeypatch):
    monkeypatch.setattr(webdataset, "__version__", "2.0.0")
    with pytest.raises(sf.ShardflowError, match=r"2\.0\.0 is not understood"):
        sf.compat.accelerate_webdataset()


def members_before_the_error(data):
    names = []
    with pytest.raises(tarfile.ReadError):
        for member in webdataset.tariterators.tar_file_iterator(io.BytesIO(data), handler=webdataset.reraise_exception):
            names.append(member["fname"])
    return names


def test_a_cut_gzip_stream_gives_the_members_before_the_cut():
    noise = random.Random(0)
    packed = gzip.compress(tar_bytes([(f"{i}.bin", noise.randbytes(600)) for i in range(40)], tarfile.GNU_FORMAT), 0)
    # Uncompressed, so that the cuts fall inside a member's data and inside its padding.
    cuts = [packed[: 1536 * members + offset] for members in (1, 30) for offset in (700, 1300)]
    expected = list(map(members_before_the_error, cuts))
    sf.compat.accelerate_webdataset()
    try:
        found = list(map(members_before_the_error, cuts))
    finally:
        sf.compat.restore_webdataset()
    assert found == expected
    assert list(map(len, found)) == [1, 2, 30, 31]
