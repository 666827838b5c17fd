"""Applying a run's model to new rows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fl_app.config import updated
from fl_app.errors import UserError, describe
from fl_app.run_folder import MODEL, read_run
from fl_app.spreadsheet import inert
from fl_app.tables.encoding import encode_inputs
from fl_app.tables.reading import read_tables
from fl_app.tables.schema import FILE_NAME
from fl_app.tables.task import TableTask
from fl_app.tasks.catalogue import build_model, build_task

_BATCH = 4096


def predict(run: Path, file: Path, keep: Sequence[str] = ()) -> pl.DataFrame:
    """A row for each of a file's: its number, the `keep` columns, and the model's answer.

    The answer is `prediction` and, for a classifier, `p(CLASS)` for each class.
    """
    task, model = _trained(run)
    if file.is_dir():
        raise UserError(f"{file}: this is a folder; give one table")
    (table,) = read_tables(file, task.schema.features)
    outputs, target = _outputs(model, encode_inputs([table], task.schema)), task.schema.target
    given, needed = outputs.shape[1:].numel(), len(target.categories) or 1
    if given != needed:
        raise UserError(
            f"{run}: its model gives {given} numbers for a row, and the label needs {needed}; "
            "resize the last layer and train again"
        )
    answer: dict[str, object] = {"row": np.arange(1, len(table) + 1)}
    if target.categories:
        answer["prediction"] = pl.Series(target.categories).gather(outputs.argmax(1).numpy())
        for name, chances in zip(target.categories, outputs.softmax(1).T, strict=True):
            answer[f"p({name})"] = chances.numpy().round(4)
    else:
        values = outputs.flatten().numpy() * target.scale + target.mean
        answer["prediction"] = pl.Series(values).round_sig_figs(9)
    frame = pl.DataFrame(answer)
    for place, name in enumerate(dict.fromkeys(keep), start=1):
        title = f"{name} (given)" if name in answer else name
        frame.insert_column(place, table.texts.gather(table.column(name)).alias(title))
    return frame


def as_text(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame with a `'` before each text that a spreadsheet would run as a formula."""
    for name in frame.select(pl.col(pl.String)).columns:
        texts = frame[name].drop_nulls().unique().to_list()
        frame = frame.with_columns(frame[name].replace(texts, list(map(inert, texts))))
    return frame.rename(inert)


def _trained(run: Path) -> tuple[TableTask, nn.Module]:
    config, schema = read_run(run).config, run / FILE_NAME
    task = build_task(updated(config, {"task.schema": str(schema)})) if schema.is_file() else None
    if not isinstance(task, TableTask):
        raise UserError(
            f"{run}: not a run on tables, as it has no {FILE_NAME}; "
            "load its model.safetensors into your module instead"
        )
    model = build_model(task)
    try:
        model.load_state_dict(load_file(run / MODEL))
    except (RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{run}: model.safetensors does not fit the model and schema: {describe(error)}"
        ) from None
    return task, model.eval()


@torch.no_grad()
def _outputs(model: nn.Module, inputs: np.ndarray) -> Tensor:
    dtype = next(model.parameters()).dtype
    batches = torch.from_numpy(inputs).split(_BATCH)
    return torch.cat([model(batch.to(dtype)) for batch in batches]).double()
