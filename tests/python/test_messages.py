"""A receive that times out, or that asyncio cancels, takes no message."""

import asyncio

import pytest

import peerlane as pl


@pytest.fixture(params=["own", "peer"])
def queue(request):
    """Two functions: one delivers a message, and one posts a receive."""
    if request.param == "own":
        sender = receiver = request.getfixturevalue("rt")
        to = source = ""
    else:
        (sender, receiver), to, source = request.getfixturevalue("peers"), "b", "a"
    return (
        lambda data: sender.send_message(1, data, peer=to).get(),
        lambda timeout=10: receiver.receive_message(1, peer=source, timeout=timeout),
    )


async def started(receive):
    task = asyncio.ensure_future(receive)
    await asyncio.sleep(0)
    return task


async def gives_up(receive, seconds=0.01):
    try:
        await asyncio.wait_for(receive, seconds)
    except asyncio.TimeoutError:
        return True
    return False


def test_a_timeout(queue):
    send, receive = queue
    with pytest.raises(pl.Timeout):
        receive(0.01).get()
    send(b"1")
    assert receive().get() == b"1"


@pytest.mark.parametrize("seconds", [0, 0.01])  # With 0, the task never starts.
def test_asyncio_s_timeout(queue, seconds):
    send, receive = queue

    async def main():
        assert await gives_up(receive(), seconds)
        await asyncio.sleep(0)
        send(b"1")
        assert await receive() == b"1"

    asyncio.run(main())


def test_a_future_that_is_used_again_gets_the_next_message(queue):
    send, receive = queue

    async def main():
        one, two, brief = receive(), receive(), receive(0.2)
        for future in (one, one, two, brief):
            assert await gives_up(future)
        for text in (b"1", b"2", b"3"):
            send(text)
        assert [await receive(), await one, await one, two.get()] == [b"1", b"2", b"2", b"3"]
        with pytest.raises(pl.Timeout):
            await brief

    asyncio.run(main())


@pytest.mark.parametrize("cancelled", [[0], [0, 1, 2], [2, 1, 0], [1, 0]])
def test_messages_that_had_arrived_stay_in_order(queue, cancelled):
    send, receive = queue

    async def main():
        futures = [receive() for _ in range(3)]
        tasks = [await started(future) for future in futures]
        for text in (b"1", b"2", b"3", b"4"):  # The loop does not run meanwhile.
            send(text)
        for index in cancelled:
            tasks[index].cancel()
        await asyncio.wait(tasks)
        got = [task.result() for task in tasks if not task.cancelled()]
        assert got + [await receive() for _ in range(4 - len(got))] == [b"1", b"2", b"3", b"4"]

    asyncio.run(main())


def test_a_receive_stays_for_others_who_wait_for_it(queue):
    send, receive = queue

    async def main():
        shared, heard = receive(), receive()
        task, settled = await started(shared), asyncio.Event()
        loop = asyncio.get_running_loop()
        heard.on_ready(lambda _: loop.call_soon_threadsafe(settled.set))
        assert await gives_up(shared) and await gives_up(heard)
        send(b"1")
        send(b"2")
        await settled.wait()
        assert [await task, heard.get()] == [b"1", b"2"]

    asyncio.run(main())
