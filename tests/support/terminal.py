"""Runs a command in a real terminal, on a private tmux server."""

import os
import subprocess
import tempfile

from bpfskel.closing import Closing

from .daemon import wait_until


class Terminal(Closing):
    def __init__(self, command, width=80, height=24):
        self._directory = tempfile.TemporaryDirectory()
        script = f'trap : INT; {command}; echo "status $?"; stty -a; cat'
        self.run_tmux("new-session", "-d", "-x", width, "-y", height, "sh", "-c", script)

    def close(self):
        self.run_tmux("kill-server")
        self._directory.cleanup()

    def run_tmux(self, *arguments):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._directory.name}/socket"]
        environment = os.environ | {"LC_ALL": "C.UTF-8"}
        return subprocess.check_output([*command, *map(str, arguments)], env=environment).decode()

    def press_keys(self, *keys):
        self.run_tmux("send-keys", *keys)

    def wait_until(self, *texts):
        """Wait until the screen contains all `texts`, and return it."""

        def has_all_texts():
            self.screen = self.run_tmux("capture-pane", "-p")
            return all(text in self.screen for text in texts)

        try:
            wait_until(has_all_texts)
        except AssertionError:
            raise AssertionError(f"no {texts} in:\n{self.screen}") from None
        return self.screen
