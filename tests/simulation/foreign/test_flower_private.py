"""What an upgrade of Flower must leave as it is. A name that has moved fails at the import."""

from flwr.app import Message, RecordDict

from simulation import flower_private as flower


def test_a_message_made_here_passes_flowers_own_checks():
    flower.act_as(7, flower.SUPERLINK_NODE_ID)
    message = Message(RecordDict(), 42, "query")
    flower.set_message_id(message, "id")
    assert (message.metadata.run_id, message.metadata.message_id) == (7, "id")
    assert not flower.validate_message(message, is_reply_message=False)
    assert flower.message_ttl_has_expired(message.metadata, float("inf"))


def test_the_replies_for_what_has_expired_have_their_codes():
    flower.act_as(7, flower.SUPERLINK_NODE_ID)
    message = Message(RecordDict(), 42, "query")
    lost = flower.unavailable_message("id", 7)
    late = flower.unavailable_reply(message.metadata, "msg_unavail")
    assert lost.error.code == flower.ErrorCode.MESSAGE_UNAVAILABLE
    assert late.error.code == flower.ErrorCode.REPLY_MESSAGE_UNAVAILABLE
