"""Folders as data sets are shipped, for the writer to read."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.data import tar_bytes


def files(root, *names):
    """Each holds its own name."""
    return tree(root, {name: name for name in names})


def tree(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def named(*names):
    return {name: name for name in names}


def tar(*names):
    return tar_bytes([(name, name.encode()) for name in names])


def texts(samples):
    return "".join(sample["json"]["text"] for sample in samples)


def layout(samples):
    return {sample.pop("__key__"): sorted(sample) for sample in samples}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(class_names=None, **columns):
    """`class_names` are those of the column "label", stored as the Hub does."""
    table = pa.table(columns)
    if class_names:
        features = {"label": {"names": class_names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()
