"""The server's published view of its devices, which `fl-deploy status` reads."""

from pydantic import BaseModel, Field

from deploy.storage import Stored


class Sighting(BaseModel, frozen=True):
    """What the server last knew of one device."""

    online: bool = False
    last_seen: float | None = None
    """Unix time of its last poll or heartbeat, which a device sends whether it trains or not."""
    stock: bool = False
    """Whether it is a stock SuperNode."""
    problem: str = ""
    """Why its last call was turned away."""


class Presence(Stored):
    """Sightings by Flower's node id."""

    devices: dict[int, Sighting] = Field(default_factory=dict)
