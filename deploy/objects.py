"""Flower sends a message as a tree of objects that are named by their hashes. To and from that."""

import json
from collections.abc import Callable
from typing import cast

from flwr.app import Array, Message

from deploy import flower_internals as flower
from deploy.flower_internals import InflatableObject, message_pb2

Tree = message_pb2.ObjectTree


def take_apart(message: Message) -> tuple[Tree, dict[str, InflatableObject]]:
    """Name a message, and return its tree and its objects. Each object is hashed once."""
    objects: dict[str, InflatableObject] = {}
    tree = _branch(message.object_id, message, objects)
    set_id(message, tree.object_id)
    return tree, objects


def set_id(message: Message, name: str) -> None:
    """Give a message its id, for which Flower has no setter."""
    message.metadata.__dict__["_message_id"] = name


def names(tree: Tree) -> list[str]:
    """The objects of a tree, each once, children before their parents."""
    return list(dict.fromkeys(node.object_id for node in flower.iterate_object_tree(tree)))


def assemble(root: str, read: Callable[[str], bytes], max_bytes: float = float("inf")) -> Message:
    """Build the message whose objects `read` gives by name.

    Raises:
        ValueError: the objects are not a message, or would take more than `max_bytes`. An array
            may name one piece many times, so a small upload can claim any size.
    """
    try:
        message = cast(Message, _Assembly(read, max_bytes).build(root))
        set_id(message, root)
    except ValueError:
        raise
    except Exception as error:  # The bytes are a peer's, and can break a parser in any way.
        raise ValueError(f"it is not a Flower message ({type(error).__name__})") from error
    return message


# Neither recursion is a nested function: one that calls itself is a reference cycle, and would keep
# a whole model in memory until the garbage collector next runs.
def _branch(name: str, item: InflatableObject, objects: dict[str, InflatableObject]) -> Tree:
    objects[name] = item
    children = (item.children or {}).items()
    return Tree(object_id=name, children=[_branch(*child, objects) for child in children])


class _Assembly:
    def __init__(self, read: Callable[[str], bytes], max_bytes: float) -> None:
        self._read, self._left = read, max_bytes
        self._built: dict[str, InflatableObject] = {}

    def build(self, name: str) -> InflatableObject:
        built = self._built
        if name not in built:
            content = self._read(name)
            kind, children, _ = flower.get_object_head_values_from_object_content(content)
            if kind == Array.__name__:
                # Flower's own way copies every array three times.
                form = json.loads(bytes(_body(content)))
                data = b"".join([self._piece(children[place]) for place in form["arraychunk_ids"]])
                built[name] = Array(form["dtype"], tuple(form["shape"]), form["stype"], data)
            else:
                parts = {child: self.build(child) for child in children}
                built[name] = flower.inflatable_class_registry[kind].inflate(content, parts)
        return built[name]

    def _piece(self, name: str) -> memoryview:
        content = self._read(name)
        self._left -= len(content)
        if self._left < 0:
            raise ValueError("it is larger than the model allows")
        return _body(content)


def _body(content: bytes) -> memoryview:
    return memoryview(content)[content.index(b"\0") + 1 :]
