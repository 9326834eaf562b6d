import asyncio
import weakref

import pytest
from slotline.server import lanes, limits


def test_what_a_failed_job_made_is_freed_before_the_next_job_runs():
    made = []

    def refuse():
        parsed = {1, 2}
        made.append(weakref.ref(parsed))
        raise ValueError("too large")

    async def run():
        refused = lanes.run(limits.MESSAGE_BYTES, refuse)
        assert await lanes.run(limits.MESSAGE_BYTES, lambda: made[0]()) is None
        with pytest.raises(ValueError, match="too large"):
            await refused

    asyncio.run(run())
