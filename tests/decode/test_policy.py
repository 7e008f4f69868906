from decode.policy import Decisions, DecodePolicy
from kvtransfer.layout import Footprint


def running(blocks, *tickets):
    """Each has ten blocks, and needs another with every hundredth token."""
    policy = DecodePolicy(blocks, 8, Footprint(100, 9), max_stall_s=1)
    for ticket in tickets:
        assert policy.admit(ticket, 50, 10_000)
        policy.advanced(ticket, 1)
    return policy


def overdrawn():
    policy = running(32, "a", "b", "c")
    policy.advanced("c", 300)
    assert policy.decide(0) == Decisions(retract=["a"])
    return policy


def test_admission_leaves_each_seat_its_next_block():
    assert not running(31, "a", "b").admit("c", 50, 10_000)
    assert running(32, "a", "b").admit("c", 50, 10_000)


def test_one_victim_is_enough_and_newcomers_wait_for_it():
    policy = overdrawn()
    assert policy.decide(0.1) == Decisions()
    policy.saved("a")
    assert policy.room_blocks == 0
    policy.remove("c")
    assert policy.decide(0.2) == Decisions(restore=["a"]) and policy.room_blocks == 10


def test_a_stored_stream_gets_its_turn_after_half_the_bound():
    policy = overdrawn()
    policy.saved("a")
    assert policy.decide(0.49) == Decisions()
    assert policy.decide(0.5) == Decisions(retract=["b"])
    policy.saved("b")
    assert policy.decide(0.51) == Decisions(restore=["a"])


def test_with_the_store_full_a_victim_stays_only_if_the_pool_can_do_without_its_room():
    policy = overdrawn()
    policy.saved("a")
    assert policy.decide(0.5).retract == ["b"] and policy.may_stay("b", 0.5)
    assert policy.decide(0.6) == Decisions()
    assert not overdrawn().may_stay("a", 0)


def test_a_step_that_lands_after_an_eviction_changes_nothing():
    policy = overdrawn()
    policy.may_stay("a", 0)
    room_blocks = policy.room_blocks
    policy.advanced("a", 1)
    assert policy.room_blocks == room_blocks == 7


def test_a_reservation_gives_way_when_nothing_else_can():
    policy = running(22, "a")
    assert policy.admit("reserved", 50, 10_000)
    policy.advanced("a", 300)
    assert policy.decide(0) == Decisions(retract=["a"])
    policy.saved("a")
    assert [policy.decide(0), policy.decide(0)] == [Decisions(revoke=["reserved"]), Decisions()]
    policy.remove("reserved")
    assert policy.decide(0) == Decisions(restore=["a"])


def test_a_shared_block_is_charged_until_its_last_holder_leaves():
    policy = running(40, "a", "b")
    policy.allocated("a", [7])
    policy.allocated("b", [7])
    rooms = [policy.room_blocks]
    for ticket in "ab":
        policy.remove(ticket)
        rooms.append(policy.room_blocks)
    assert rooms == [40 - 19 - 2, 40 - 10 - 1, 40]


def checkpoints(policy, tokens):
    """The positions ordered over so many steps, each with the step that ordered it."""
    orders = []
    for step in range(1, tokens + 1):
        policy.advanced("a", 1)
        orders += [(step, position) for _, position in policy.decide(0).checkpoint]
    return orders


def test_checkpoints_are_ordered_ahead_at_the_first_boundary_and_then_at_intervals():
    policy = DecodePolicy(99, 8, Footprint(100, 9), max_stall_s=1, checkpoint_tokens=200)
    policy.admit("a", 50, 510)
    assert checkpoints(policy, 459) == [(43, 100), (243, 300), (443, 500)]


def test_a_prompt_that_ends_at_a_boundary_is_checkpointed_there_before_its_first_step():
    policy = DecodePolicy(99, 8, Footprint(100, 9), max_stall_s=1, checkpoint_tokens=200)
    policy.admit("a", 100, 510)
    policy.allocated("a", [7])
    assert policy.decide(0).checkpoint == [("a", 100)]


def test_a_stream_that_grew_while_it_migrated_is_charged_and_checkpointed_where_it_arrives():
    policy = DecodePolicy(99, 8, Footprint(100, 9), max_stall_s=1, checkpoint_tokens=100)
    policy.admit("a", 50, 10_000, migrating=True)
    room_blocks = policy.room_blocks
    policy.arrived("a", 298)
    assert policy.room_blocks == room_blocks - 3 and checkpoints(policy, 100) == [(95, 400)]
