"""What a process uses: CPU time and memory. Needs Linux."""

import time
from typing import Protocol

import psutil


class Program(Protocol):
    @property
    def pid(self) -> int: ...


def process_tree(program: Program) -> list[psutil.Process]:
    root = psutil.Process(program.pid)
    return [root, *root.children(recursive=True)]


def cpu_clock(pid: int) -> float:
    """One process's user and system seconds, from its CPU clock: /proc counts only in steps of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)


def cpu_seconds(program: Program) -> float:
    return sum(cpu_clock(process.pid) for process in process_tree(program))


def rss_mib(program: Program) -> float:
    return float(sum(process.memory_info().rss for process in process_tree(program)) / 2**20)
