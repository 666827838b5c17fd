"""TensorBoard scalars, for watching a run live."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fl_app.errors import ConfigError
from fl_app.records import RoundRecord

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class Board:
    """Writes each record's numbers under `tensorboard/` in a run folder, and nothing else."""

    def __init__(self, folder: Path) -> None:
        if find_spec("tensorboard") is None:
            raise ConfigError("tensorboard = true: it needs `pip install 'fl-app[tensorboard]'`")
        self._folder = folder / "tensorboard"
        self._writer: SummaryWriter | None = None

    def write(self, record: RoundRecord) -> None:
        """Add one round."""
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # A resumed run redoes the rounds after its checkpoint, whose old points must go.
            self._writer = SummaryWriter(self._folder, purge_step=record.round, flush_secs=2)
        scalars = {f"metrics/{name}": value for name, value in record.metrics.items()}
        scalars |= record.model_dump(exclude={"round", "not_private"})
        if record.not_private:
            scalars["epsilon_NOT_PRIVATE"] = scalars.pop("epsilon")
        for name, value in scalars.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(name, value, record.round)

    def close(self) -> None:
        """Write out what is pending."""
        if self._writer:
            self._writer.close()
