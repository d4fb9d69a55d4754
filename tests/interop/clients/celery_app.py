"""Celery tasks, and a program that calls them. The environment names the server."""

from celery import Celery, chord

app = Celery("celery_app")


@app.task
def add(*numbers):
    return sum(numbers)


@app.task
def total(numbers):
    return sum(numbers)


@app.task(bind=True, default_retry_delay=0)
def flaky(task):
    if task.request.retries < 2:
        raise task.retry()
    raise ValueError("gave up")


def main():
    assert add.delay(1, 2).get(timeout=60) == 3
    assert (add.s(1) | add.s(2).set(countdown=0.1, priority=3))().get(timeout=60) == 3
    assert chord(add.s(number, 1) for number in range(20))(total.s()).get(timeout=60) == 210
    assert repr(flaky.delay().get(timeout=60, propagate=False)) == "ValueError('gave up')"
    assert [*app.control.ping(timeout=60, limit=1)[0].values()] == [{"ok": "pong"}]
    print("done")


if __name__ == "__main__":
    main()
