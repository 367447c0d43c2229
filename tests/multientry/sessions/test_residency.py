import re
import sys
from pathlib import Path

import pytest
import torch
from twins import Twins, module


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_table_takes_memory_only_for_the_rows_that_are_read():
    table = torch.randn(2**16, 320)
    pair = Twins(module(table=table), rows=(lambda s, i: s.table[i], (torch.tensor([0]),)))
    pair.call("rows", torch.tensor([40_000]))
    pattern = rf"{re.escape(str(pair.path.resolve()))}\n(?:.*\n)*?Rss: +(\d+) kB"
    resident = [
        int(size) * 1024 for size in re.findall(pattern, Path("/proc/self/smaps").read_text())
    ]
    assert resident and sum(resident) < table.nbytes / 4
