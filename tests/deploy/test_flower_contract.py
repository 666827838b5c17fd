"""What `deploy` assumes of Flower's private modules. A failure here means that Flower changed.

The Fleet handlers and the link state are exercised by the tests that run a real server.
"""

import gc
import weakref

import flwr
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.cli.install import install_from_fab
from flwr.supercore.inflatable.inflatable_object import get_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

from deploy import flower_internals as flower
from deploy import objects
from deploy.bundle import Bundle
from deploy.server.spool import Spool
from fl_app.config import load_config


@pytest.fixture
def message(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(flower.TaskIdentity, name, 1)
    # The zeros are one piece, named several times.
    arrays = {"zeros": Array(np.zeros(3_000_000)), "ramp": Array(np.arange(7))}
    return Message(RecordDict({"arrays": ArrayRecord(arrays)}), 2, "train")


def contents_of(message):
    tree, parts = objects.take_apart(message)
    return tree, {name: part.deflate() for name, part in parts.items()}


def test_the_release_is_the_one_that_was_read():
    assert flwr.__version__.startswith("1.42.")


def test_our_objects_are_flowers_own(message):
    tree, contents = contents_of(message)
    assert tree == get_object_tree(message)
    ours = objects.assemble(tree.object_id, contents.__getitem__)
    theirs = inflate_object_from_contents(tree.object_id, dict(contents))
    assert ours.content["arrays"] == theirs.content["arrays"] == message.content["arrays"]
    assert ours.metadata.message_id == tree.object_id


def test_a_message_is_freed_without_the_garbage_collector(message):
    tree, contents = contents_of(message)
    gc.disable()
    try:
        received = objects.assemble(tree.object_id, contents.__getitem__)
        array = weakref.ref(received.content["arrays"]["zeros"])
        objects.take_apart(received)
        del received
        assert array() is None
    finally:
        gc.enable()


def test_a_small_upload_cannot_unfold_past_its_allowance(message):
    tree, contents = contents_of(message)
    uploaded = sum(map(len, contents.values()))
    with pytest.raises(ValueError, match="larger than the model allows"):
        objects.assemble(tree.object_id, contents.__getitem__, uploaded)


def test_the_spool_checks_hashes_and_leaves_no_file(message, tmp_path):
    spool, (tree, contents) = Spool(tmp_path / "spool"), contents_of(message)
    assert set(spool.preregister(1, tree)) == set(contents)
    with pytest.raises(ValueError, match="does not match its hash"):
        spool.put(tree.object_id, b"something else")
    for name, content in contents.items():
        spool.put(name, content)
    assert {name: spool.get(name) for name in contents} == contents
    spool.delete(tree.object_id)
    assert not list(spool.folder.iterdir())


def test_flower_installs_our_bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    content = Bundle.build(load_config({}), Ed25519PrivateKey.generate()).content
    assert (install_from_fab(content, skip_prompt=True) / "fl_app_bundle.py").exists()
