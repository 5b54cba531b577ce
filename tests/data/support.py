"""Writing rows in each format, and loading them with a tokenizer that can be read back."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from reap_hub.data.load import load_data
from reap_hub.recipe import Recipe
from tests.zoo import byte_tokenizer

TOKENIZER = byte_tokenizer()


def numbered(count, word="row"):
    return [{"text": f"{word} {number:05}"} for number in range(count)]


def write(path, rows, **parquet_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = path.name.removesuffix(".gz").rpartition(".")[2]
    names = list({name: None for row in rows for name in row})
    if kind in ("parquet", "arrow"):
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
        if kind == "parquet":
            pq.write_table(table, path, **parquet_options)
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
        return path
    text = io.StringIO()
    if kind in ("csv", "tsv"):
        writer = csv.DictWriter(text, names, delimiter="," if kind == "csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
    elif kind == "txt":
        text.writelines(row["text"] + "\n" for row in rows)
    elif kind == "json" and path.suffix != ".gz":
        json.dump(rows, text, indent=1)
    else:
        text.writelines(json.dumps(row) + "\n" for row in rows)
    data = text.getvalue().encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def load(calibration=(), tokenizer=TOKENIZER, max_length=512, **options):
    return load_data(Recipe(calibration=calibration, **options), tokenizer, max_length)


def texts(corpus):
    return [TOKENIZER.decode(row.tokens) for row in corpus.rows]


def read(calibration, **options):
    return sorted(texts(load(calibration, no_eval=True, **options).calibration))


def chat(question, answer, **more):
    reply = {"role": "assistant", "content": answer, **more}
    return {"messages": [{"role": "user", "content": question}, reply]}


def prose(length, seed=0):
    return "".join(random.Random(seed).choices("etaoinshrdlu   ", k=length))


def templated(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def replies(row):
    return TOKENIZER.decode(row.tokens[row.assistant])
