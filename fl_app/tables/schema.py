"""The schema file: the columns, categories and scaling that every site shares."""

from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from fl_app.config.schema import Section
from fl_app.config.sources import read_toml
from fl_app.errors import ConfigError

FILE_NAME = "schema.toml"

_PREAMBLE = """\
# A column of numbers has `mean` and `scale`: the model sees (value - mean) / scale.
# A column of categories lists them. Any other value is an error, unless `other = true`.
"""


class Column(Section):
    """A column of numbers or, if it lists any, of categories."""

    mean: float = 0.0
    scale: Annotated[float, Field(gt=0)] = 1.0
    categories: tuple[str, ...] = ()
    other: bool = False
    """Whether values that are not listed are allowed, as one more category."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if self.categories and self.model_fields_set & {"mean", "scale"}:
            raise ValueError("has categories, so it cannot have a mean or a scale")
        if not self.categories and self.model_fields_set & {"categories", "other"}:
            raise ValueError("must list at least one category")
        if len(set(self.categories)) < len(self.categories):
            raise ValueError("lists a category twice")
        return self

    @property
    def width(self) -> int:
        """Its inputs to the model: one a category, or a number and whether that is missing."""
        return len(self.categories) + self.other if self.categories else 2


class Schema(Section):
    """How rows become a model's inputs and targets. The inputs follow the order of `columns`."""

    format: Literal[1, "1"]
    label: str
    columns: dict[str, Column]
    """The label's column and those that the model sees. A file may have more."""
    left_out: dict[str, str] = {}
    """Why the draft did not use a column. Only people read this."""

    @model_validator(mode="after")
    def _can_be_learned(self) -> Self:
        if self.label not in self.columns:
            raise ValueError(f"the label, {self.label!r}, must be one of the columns")
        if len(self.target.categories) == 1 or self.target.other:
            raise ValueError("the label needs two or more categories, and cannot have `other`")
        if not self.features:
            raise ValueError("there must be a column beside the label")
        return self

    @property
    def target(self) -> Column:
        """The label's column: categories to classify, or numbers to regress."""
        return self.columns[self.label]

    @property
    def features(self) -> dict[str, Column]:
        """The columns that the model sees."""
        return {name: column for name, column in self.columns.items() if name != self.label}

    @property
    def width(self) -> int:
        """The number of inputs to the model."""
        return sum(column.width for column in self.features.values())

    def to_toml(self) -> str:
        """The schema as a file that `read_schema` reads."""
        table = self.model_dump(by_alias=True, exclude_unset=True)
        return _PREAMBLE + tomli_w.dumps(table)


def read_schema(path: Path) -> Schema:
    """The schema in a file."""
    try:
        return Schema.model_validate(read_toml(path, "`fl-app schema` drafts a schema file"))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ", ".join(filter(None, [str(path), ".".join(map(str, problem["loc"]))]))
        raise ConfigError(f"{place}: {problem['msg'].removeprefix('Value error, ')}") from None
