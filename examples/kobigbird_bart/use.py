"""Summarise with a model, or push it to the Hub."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from reap_hub import surgery

from .files import TRAINING_FILE, load, load_config
from .rows import encode, read_rows


def predict(location: str, file: Path, *, source_length: int, num_beams: int) -> Iterator[str]:
    """One summary for each row of `file`."""
    model, tokenizer = load(location)
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    rows = read_rows(file, model.config.doc_types, with_summary=False)
    for example in encode(rows, model.config, tokenizer, source_length):
        batch = tokenizer.pad([example], return_tensors="pt").to(model.device)
        ids = model.generate(**batch, num_beams=num_beams)
        yield tokenizer.decode(ids[0], skip_special_tokens=True)


def push(folder: Path, target: surgery.Repo) -> surgery.Publication:
    config, record = load_config(folder), folder / TRAINING_FILE
    on_hub = [source["name"] for source in config.sources if source["commit"]]
    metadata = {"library_name": "transformers", "pipeline_tag": "summarization", "language": "ko"}
    card = surgery.render_template(
        Path(__file__).with_name("card.md.jinja"),
        metadata | ({"base_model": on_hub} if on_hub else {}),
        repo_id=target.repo_id,
        config=config.to_dict(),
        training=json.loads(record.read_bytes()) if record.exists() else None,
    )
    with ExitStack() as stack:
        sources = [stack.enter_context(surgery.open_checkpoint(name)) for name in on_hub]
        return surgery.publish_folder(
            folder,
            target,
            title="Add the summariser",
            files={"README.md": card},
            include=[TRAINING_FILE] if record.exists() else [],
            sources=sources,
        )
