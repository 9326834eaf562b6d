from slotline.server.generation.generator import Generator, State


def test_a_failure_keeps_its_first_cause():
    generator = Generator("model", max_waiting=1)
    generator.fail("rank 1 has exited or stopped answering")
    generator.fail("rank 1 was killed by signal 9")
    assert (generator.state, generator.detail) == (State.FAILED, "rank 1 has exited or stopped answering")
