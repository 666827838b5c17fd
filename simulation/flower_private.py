"""Everything that the simulation needs from Flower and that Flower does not make public.

`tests/simulation/foreign/test_flower_private.py` says which of these an upgrade has moved.
"""

from flwr.app import Message
from flwr.common.config import flatten_dict, get_project_config
from flwr.common.constant import NUM_PARTITIONS_KEY, PARTITION_ID_KEY, SUPERLINK_NODE_ID, ErrorCode
from flwr.server.superlink.linkstate.utils import (
    create_message_error_unavailable_ins_message as unavailable_message,
)
from flwr.server.superlink.linkstate.utils import (
    create_message_error_unavailable_res_message as unavailable_reply,
)
from flwr.server.superlink.linkstate.utils import message_ttl_has_expired
from flwr.server.utils.validator import validate_message
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "NUM_PARTITIONS_KEY",
    "PARTITION_ID_KEY",
    "SUPERLINK_NODE_ID",
    "ErrorCode",
    "Run",
    "act_as",
    "flatten_dict",
    "get_project_config",
    "message_ttl_has_expired",
    "set_message_id",
    "unavailable_message",
    "unavailable_reply",
    "validate_message",
]


def act_as(run_id: int, node_id: int) -> None:
    """Say who this process is, without which `Message(...)` raises."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, node_id, 1


def set_message_id(message: Message, message_id: str) -> None:
    """Give a message its id, which only Flower's own grids are meant to do."""
    vars(message.metadata)["_message_id"] = message_id
