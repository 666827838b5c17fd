"""The `table` task: each site's rows, encoded by one schema."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

from fl_app.config import RunConfig
from fl_app.errors import ConfigError
from fl_app.tables import sites
from fl_app.tables.drafting import draft_schema
from fl_app.tables.encoding import encode
from fl_app.tables.reading import read_tables, table_files
from fl_app.tables.schema import FILE_NAME, Schema, read_schema
from fl_app.tables.table import Table, folded
from fl_app.tasks import models
from fl_app.tasks.task import Client, ClientData, Task


class TableTask(Task):
    """Classification or regression on CSV and Parquet files."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self._schema: Schema | None = None
        self._sites: sites.Sites | None = None
        if file := config.task.schema_file:
            self._adopt(read_schema(Path(file).expanduser()))
        elif config.private:
            raise _schema_needed("deriving it would read rows outside the privacy guarantee")
        elif not config.task.label:
            raise ConfigError("task.label: name the column to predict")

    @property
    def schema(self) -> Schema:
        """The schema that was given, or that `load` derived."""
        if self._schema is None:
            raise _schema_needed("outside a simulation nobody sees every site's rows")
        return self._schema

    def load(self) -> None:
        self._simulated()

    def clients(self) -> Sequence[str]:
        return self._simulated().names

    def client_data(self, client: Client) -> ClientData:
        if client.index is not None:
            return self._simulated(client.count).data(client.index)
        schema = self.schema
        examples, _ = encode(self._read(self._data), schema)
        if self.config.private:  # The device reports no scores, so it has no use for test rows.
            return ClientData(examples)
        owners = np.zeros(len(examples), np.int64)
        return sites.named_sites(examples, [client.name], owners, self.config).data(0)

    def server_data(self) -> Dataset[Any] | None:
        if not (path := self.config.task.test_data):
            return None
        return encode(self._read(Path(path).expanduser()), self.schema)[0]

    def model(self) -> nn.Module:
        outputs = len(self.schema.target.categories) or 1
        return models.build(self.config.task.model, (self.schema.width,), outputs)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        if self.classes:
            return F.cross_entropy(output, target)
        # Squared error near the target; beyond one deviation, a slope that cannot blow SGD up.
        return F.huber_loss(output.reshape(target.shape), target)

    def metrics(self, output: Any, target: Tensor) -> Mapping[str, Tensor | float]:
        if self.classes:
            return super().metrics(output, target)
        error = F.l1_loss(output.reshape(target.shape), target)
        return {"mae": float(error) * self.schema.target.scale}

    def files(self) -> Mapping[str, str]:
        return {FILE_NAME: self.schema.to_toml()}

    @property
    def _data(self) -> Path:
        if not self.config.task.data:
            raise ConfigError("task.data: name a table, or a folder with one table a client")
        return Path(self.config.task.data).expanduser()

    def _adopt(self, schema: Schema) -> None:
        label = self.config.task.label
        if label and folded(label) != folded(schema.label):
            raise ConfigError(f"task.label = {label}: the schema's label is {schema.label}")
        self._schema, self.classes = schema, schema.target.categories or None
        self.input_shape = (schema.width,)

    def _read(self, path: Path) -> list[Table]:
        return read_tables(path, self.schema.columns if self._schema else [self._label])

    @property
    def _label(self) -> str:
        return str(self.config.task.label)

    def _simulated(self, count: int | None = None) -> sites.Sites:
        """Every client's rows, read on first use."""
        count = count or self.config.num_supernodes
        if self._sites is None:
            self._sites = self._split(self._read(self._data), count or len(super().clients()))
        if count and count != len(self._sites.names):
            raise ConfigError(
                f"num-supernodes = {count}: task.data has {len(self._sites.names)} sites, and each "
                "is one client"
            )
        return self._sites

    def _split(self, tables: list[Table], count: int) -> sites.Sites:
        self._check_test_data(tables)
        stored = sum(table.path.stat().st_size for table in tables)
        self.example_bytes = round(stored / max(1, sum(map(len, tables))))
        column = self.config.task.site
        if self._schema is None:
            self._adopt(draft_schema(tables, self._label, column))
        examples, labelled = encode(tables, self.schema, quiet=self.config.private)
        if column:
            names, owners = sites.owners_by_column(tables, column)
        elif self._data.is_dir():
            names, owners = sites.owners_by_file(tables)
        else:
            return sites.partitioned_sites(examples, count, self.config)
        return sites.named_sites(examples, names, owners[labelled], self.config)

    def _check_test_data(self, tables: list[Table]) -> None:
        if not (path := self.config.task.test_data):
            return
        for file in table_files(Path(path).expanduser()):
            if any(file.samefile(table.path) for table in tables):
                raise ConfigError(
                    f"task.test-data = {path}: {file.name} is in task.data too, so the model "
                    "would be tested on rows that it trained on; keep the two apart"
                )


def _schema_needed(reason: str) -> ConfigError:
    return ConfigError(
        f"task.schema: it must be given, since {reason}; "
        "draft one from a sample that may be shared, with `fl-app schema`"
    )
