"""PEERLANE_BACKTRACE."""

import os
from pathlib import Path

from scripting import Case


class Backtrace(Case):
    def test_an_error_names_the_call_that_posted_its_operation(self):
        a = self.start(PEERLANE_BACKTRACE="1")
        a("receive 1 0", "cancel 0", "receive 2 1", "cancel 1")
        source = Path(__file__).with_name("scripted.cpp").read_text()
        line = source.partition("device.receive(")[0].count("\n") + 1
        for wait in ("get 0", "sync 0"):
            error, _, stack = a.answer(wait).partition("|It was posted from:|")
            self.assertRegex(error, "^cancelled receive . on device 0")
            self.assertGreater(stack.count("|"), 2)
            if os.environ.get("PEERLANE_HAS_LIBBACKTRACE"):
                self.assertRegex(
                    stack,
                    rf"^  peerlane::Device::receive[^|]*\|[^|]*post_half[^|]*scripted.cpp:{line}\|"
                    r"[^|]*obey[^|]*\|  main ",
                )

    def test_it_is_off_unless_asked_for(self):
        for variables in ({}, {"PEERLANE_BACKTRACE": "0"}):
            a = self.start(**variables)
            a("receive 1 0", "cancel 0")
            self.assertRegex(a.answer("get 0"), r"^cancelled [^|]*$")
