import json

import pytest
import webdataset as wds

import shardflow as sf
from tests.support.data import plain


@pytest.fixture
def convert(tmp_path_factory):
    """Writes a source, and gives its samples as both shardflow and webdataset read them."""

    def convert(source, fn=None, decode=True, **options):
        convert.dest = tmp_path_factory.mktemp("shards")
        convert.result = sf.write(source, convert.dest, fn, **options)
        paths = sorted(map(str, convert.dest.glob("*.tar")))
        theirs = list(wds.DataPipeline(wds.SimpleShardList(paths), wds.tarfile_to_samples()))
        pipe = sf.shards(convert.dest)
        assert plain(list(pipe)) == plain(theirs) and len(theirs) == convert.result.samples
        convert.classes = pipe.classes
        convert.skipped = [json.loads(line)["name"] for p in convert.dest.glob("*.skipped.jsonl") for line in p.open()]
        assert len(convert.skipped) == convert.result.skipped
        return plain(list(pipe.decode() if decode else pipe))

    return convert
