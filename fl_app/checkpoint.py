"""All that a run needs to carry on after a round, in one safetensors file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from fl_app.config import Settings
from fl_app.errors import UserError
from fl_app.records import ClientResult, Record
from fl_app.storage import write_whole
from strategies.layout import Weights

FORMAT = "1"


class Position(Record):
    """How far a run had come."""

    settings: Settings
    """What it ran with, which an edit to `config.toml` must not change."""
    round: int = 0
    charges: int = 0
    """The length of the privacy ledger, which must never be found shorter."""
    client_results: list[ClientResult] = []


@dataclass(frozen=True)
class Checkpoint:
    """The global weights and the state of every stage, after `position.round`."""

    position: Position
    weights: Weights
    state: Mapping[str, Tensor]

    def write(self, path: Path) -> None:
        """Replace the file at once."""
        tensors = {f"weights/{name}": tensor for name, tensor in self.weights.items()}
        tensors |= {f"state/{name}": tensor for name, tensor in self.state.items()}
        metadata = {"format": FORMAT, "position": self.position.model_dump_json()}
        write_whole(path, to_bytes(tensors, metadata))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Raises `UserError` if the file is damaged, or from a later release."""
        parts: dict[str, Weights] = {"weights": {}, "state": {}}
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata["format"] != FORMAT:
                    raise UserError(f"{path} has format {metadata['format']}: upgrade fl-app")
                for key in file.offset_keys():
                    part, _, name = key.partition("/")
                    parts[part][name] = file.get_tensor(key).clone()
            position = Position.model_validate_json(metadata["position"])
        except (safetensors.SafetensorError, KeyError, ValidationError) as error:
            raise UserError(
                f"{path} is truncated or damaged ({error}); restore it from a backup or, if the "
                "run is not private, move it away to train again from round 1"
            ) from None
        return cls(position, parts["weights"], parts["state"])


def to_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Tensors as a safetensors file. Tied ones are each written whole."""
    apart = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(apart, metadata)
