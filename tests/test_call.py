"""A function called in a process of its own, as the API and the doctor call theirs."""

import logging
import os
import socket
import time

import pytest

from asyncdflash.child import Call
from asyncdflash.errors import Interrupted, RunError
from asyncdflash.process import kill_own_group


def chatter(first, second):
    print("a library prints")
    logging.getLogger("asyncdflash.steps").warning("a warning")
    return first, second


def test_the_log_and_the_result_arrive_whatever_is_printed():
    heard = []
    call = Call(chatter, "log", 2, on_log=heard.append)
    assert call.result() == ("log", 2)
    assert [(one.name, one.getMessage()) for one in heard] == [("asyncdflash.steps", "a warning")]


def test_an_unexpected_error_arrives_as_a_run_error():
    with pytest.raises(RunError, match="ZeroDivisionError"):
        Call(divmod, 1, 0).result()


def test_a_call_acts_when_its_caller_has_gone():
    call = Call(time.sleep, 600, when_orphaned=kill_own_group)
    try:
        assert not call.wait(1)
        with socket.socket(fileno=os.dup(call._connection.fileno())) as ours:
            ours.shutdown(socket.SHUT_WR)
        assert call.wait(60) and call.process.returncode == -9
    finally:
        call.kill()


def test_a_call_that_is_asked_to_stop_at_once_still_unwinds():
    call = Call(time.sleep, 600)
    call.stop()
    with pytest.raises(Interrupted, match="SIGTERM"):
        call.result()


def negated(value):
    return -value


def test_a_tensor_outlives_the_process_that_made_it():
    import torch

    assert Call(negated, torch.arange(3)).result().tolist() == [0, -1, -2]
