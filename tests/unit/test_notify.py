"""Notifications to systemd when its socket is full or missing."""

import math
import socket
import threading
import time
from contextlib import suppress

import pytest

from bpfstat.service.notify import Notifier


@pytest.fixture
def address(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", path := str(tmp_path / "notify"))
    monkeypatch.delenv("WATCHDOG_USEC", raising=False)
    return path


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as receiver:
        yield receiver


def fill_queue(address):
    with suppress(BlockingIOError):
        while True:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
                sender.sendto(b"", address)


def receive_all(systemd):
    messages = []
    with suppress(BlockingIOError):
        while True:
            messages.append(systemd.recv(4096).decode())
    return [message for message in messages if message]


@pytest.mark.parametrize("is_bound", [True, False])
def test_unsent_notifications_do_not_block_and_are_retried(is_bound, address, systemd, caplog):
    if is_bound:
        systemd.bind(address)
        fill_queue(address)
    notifier, start = Notifier(), time.monotonic()
    for index in range(3):
        notifier.notify_reloading()
        notifier.notify_ready(str(index))
    assert time.monotonic() - start < 1
    if not is_bound:
        systemd.bind(address)
    assert receive_all(systemd) == []
    time.sleep(max(notifier.due_at - time.monotonic(), 0))
    notifier.run_pending()
    reloading, ready = receive_all(systemd)
    assert (reloading.split()[0], ready) == ("RELOADING=1", "READY=1\nSTATUS=2")
    assert (notifier.due_at, len(caplog.records)) == (math.inf, 1)


def test_the_stopping_notification_blocks_while_the_queue_is_full(address, systemd):
    systemd.bind(address)
    fill_queue(address)
    reader = threading.Timer(0.1, systemd.recv, [1])
    reader.start()
    Notifier().notify_stopping()
    reader.join()
    assert receive_all(systemd) == ["STOPPING=1\nSTATUS=Detaching"]
