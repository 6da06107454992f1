"""What a person sees on a terminal: the progress line, the chat and the help."""

import fcntl
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time

import pytest
from program import PROGRAM, command_line, lathe, write_rows

ERASE = "\r\x1b[K"
SHAPE = {"layers": 1, "hidden": 64, "heads": 2, "seq": 63, "batch": 4}
UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"


class Terminal:
    """A command whose controlling terminal is a pty, so that Ctrl-C is a key."""

    def __init__(self, columns, *words, stdout=None, **flags):
        self.screen, self.device = pty.openpty()
        self.resize(columns)
        self.unread = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command_line(*words, **flags)],
            stdin=self.device,
            stdout=stdout or self.device,
            stderr=self.device,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.screen)
        os.close(self.device)

    def resize(self, columns):
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def read_until(self, text):
        """What was shown before `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.screen], [], [], 60)[0], f"no {text!r} in {self.unread!r}"
            self.unread += os.read(self.screen, 1 << 16)
        shown, _, self.unread = self.unread.partition(text.encode())
        return shown.decode()

    def is_editing(self):
        return not termios.tcgetattr(self.device)[3] & termios.ICANON

    def type(self, keys):
        os.write(self.screen, keys.encode())

    def at_prompt(self, keys):
        self.read_until("\n> ")  # an edit redraws the prompt, on the same line
        deadline = time.monotonic() + 60
        while not self.is_editing() and time.monotonic() < deadline:
            time.sleep(0.01)
        self.type(keys)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    file = tmp_path_factory.mktemp("text") / "text.txt"
    file.write_text("Round and round the handle goes.\n" * 60)
    return file


@pytest.fixture(scope="module")
def talker(text, tmp_path_factory):
    """It answers two messages, and knows a first from a second turn."""
    folder = tmp_path_factory.mktemp("talker")
    lathe("pretrain", data=text, out=folder / "base", steps=1, **SHAPE)
    chats = [["Hi", "Hello", "Hi", "You again"], ["Hé", "Salut"]]
    rows = [
        {"messages": [{"role": ["user", "assistant"][i % 2], "content": turn} for i, turn in enumerate(chat)]}
        for chat in chats
    ]
    turns = {"system": "Shout.", "user": "Hi", "assistant": "HELLO"}
    rows.append({"messages": [{"role": role, "content": content} for role, content in turns.items()]})
    data = write_rows(folder / "rows.jsonl", rows)
    lathe("finetune", model=folder / "base", data=data, out=folder / "out", method="full", steps=300, lr=3e-3)
    return folder / "out"


def test_the_progress_line_keeps_whole_fields_as_the_window_changes(text, tmp_path):
    step, loss, left = r"step \d+/1000000", r"loss \d+\.\d{4}", r"[\d:]+ left"
    speed, bar = r"[\d,]+ tokens/s", r"train \[[= ]{16}\]"
    expected = {
        200: rf"{bar}  {left}  {step}  {loss}  norm \S+  {speed}  \S+ TFLOP/s.*  skipped 0",
        72: rf"(train  )?{left}  {step}  {loss}  {speed}(  \S+ TFLOP/s)?",
        34: rf"{step}  {loss}",
        8: r"step \d+/?\d*",
    }
    with Terminal(200, "pretrain", data=text, out=tmp_path / "out", steps=10**6, **SHAPE) as terminal:
        terminal.read_until(ERASE)
        for columns, pattern in expected.items():
            terminal.resize(columns)
            lines = (terminal.read_until(ERASE) for _ in range(50))
            line = next(line for line in lines if len(line) < columns)
            assert re.fullmatch(pattern, line)
            assert len(terminal.read_until(ERASE)) < columns


def test_chat_edits_and_recalls_lines_and_keeps_stdout_for_the_answers(talker, tmp_path):
    answers = tmp_path / "answers"
    with answers.open("w") as out, Terminal(80, "chat", stdout=out, model=talker, temperature=0) as terminal:
        terminal.at_prompt(f"i{LEFT}H\r")
        terminal.at_prompt(f"{UP}\r")
        terminal.at_prompt("/help\r")
        assert "/reset" in terminal.read_until("Ctrl-C")
        terminal.at_prompt("/rset\r")
        assert "/reset" in terminal.read_until("See /help")
        terminal.at_prompt("/reset\r")
        terminal.at_prompt("discarded")
        terminal.read_until("discarded")
        time.sleep(0.2)  # libedit sees a signal only while it waits for a key
        terminal.type(CTRL_C)
        terminal.at_prompt("Héé\x7f\r")
        terminal.at_prompt(CTRL_D)
        assert terminal.process.wait(30) == 0
        assert not terminal.is_editing()
    assert answers.read_text().splitlines() == ["Hello", "You again", "Salut"]


def test_ctrl_c_stops_only_the_answer(talker):
    endless = {"ignore_eos": True, "max_new_tokens": 10**5, "context": 10**5, "temperature": 0}
    with Terminal(80, "chat", model=talker, **endless) as terminal:
        for _ in range(2):
            terminal.at_prompt("Hi\r")
            terminal.read_until("Hello")
            terminal.type(CTRL_C)
            terminal.read_until("(stopped)")
            terminal.at_prompt("/reset\r")
        terminal.at_prompt("/exit\r")
        assert terminal.process.wait(30) == 0


def test_the_system_message_outlasts_a_reset(talker):
    done = lathe("chat", model=talker, temperature=0, system="Shout.", stdin="Hi\n/reset\nHi\n")
    assert done.stdout == "HELLO\nHELLO\n"


def test_piped_chat_shows_no_prompt_and_ends_on_sigint(talker):
    done = lathe("chat", model=talker, temperature=0, stdin="/help\r\nHi\r\n\n/rset")
    assert done.stdout.startswith("Hello\n") and done.stdout.count("\n") >= 2
    assert "/reset" in done.stderr and "> " not in done.stderr
    line = command_line("chat", model=talker, temperature=0, prompt="Hi")
    # A test run in the background of a shell has SIGINT ignored, and its children inherit that.
    line = ["env", "--default-signal=INT", *line]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"Hello\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT


SHARED = {"--device": "cpu", "--dtype": "f32", "--threads": "1", "--deterministic": None, "--seed": "1"}
SHARED["--trace"] = "trace.json"
DEVICE_FLAGS = {"--device", "--dtype", "--threads", "--deterministic"}
# Of the commands that do not use every shared flag.
USED = {"info": DEVICE_FLAGS, "explain": DEVICE_FLAGS, "corpus build": {"--threads"}, "completion": set()}
USED |= dict.fromkeys(["score", "eval", "export"], DEVICE_FLAGS | {"--trace"})
USED |= dict.fromkeys(["tokenize", "corpus info", "corpus show", "corpus merge"], frozenset())


def offered(*words):
    done = subprocess.run([PROGRAM, "completion", "--offer", *words], capture_output=True, text=True)
    return [row.split("\t")[0] for row in done.stdout.splitlines()]


def test_each_help_lists_only_the_shared_flags_in_use_and_all_are_accepted():
    commands = [command for command in offered("") if command != "corpus"]
    commands += [f"corpus {action}" for action in offered("corpus", "")]
    assert USED.keys() < set(commands)
    for command in commands:
        words = [PROGRAM, *command.split()]
        text = subprocess.run([*words, "--help"], capture_output=True, text=True, check=True).stdout
        listed = set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))
        assert listed & SHARED.keys() == USED.get(command, SHARED.keys()), command
        assert set(offered(*words[1:], "--")) & SHARED.keys() == listed & SHARED.keys(), command
        assert "Ignored" not in text, command
        if command != "completion":
            # The first flag that a command does not know is the one that it names.
            shared = [word for flag in SHARED.items() for word in flag if word]
            done = subprocess.run([*words, *shared, "--nonsense"], capture_output=True, text=True)
            assert "unknown flag --nonsense" in done.stderr, command
