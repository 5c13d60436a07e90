"""Time and memory of opening a data set and reading from it, at two sizes.

    python benchmarks/data.py [--rows 100000] [--kinds jsonl,json,csv,parquet]

Ten times the rows may cost twelve times the time and 1.5 times the memory; otherwise the exit status is 1. The time is
the processor time of the reading alone, so that neither start-up nor other programs flatter or spoil the ratio.
"""

import argparse
import csv
import json
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tp.config.schema import Context
from tp.data.config import ConversationData
from tp.data.order import row_at
from tp.data.splits import open_data


def write(path: Path, count: int) -> None:
    rows = ({"question": f"A crate holds {i} pears and {i % 97} more arrive. " * 3, "answer": i} for i in range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path, row_group_size=count)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            table = csv.DictWriter(file, ["question", "answer"])
            table.writeheader()
            table.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path) -> tuple[float, float]:
    """Seconds, and peak resident megabytes, to index the file and read a hundredth of it in shuffled order."""
    config = ConversationData(train={"data_path": str(path), "split_validation_size": 0.05})
    start = time.process_time()
    train = open_data(config, Context(path.parent, path.parent), seed=0).train
    for position in range(len(train) // 100):
        train[row_at(position, len(train), seed=0, epoch=0)]
    # ru_maxrss would include the parent's peak.
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return time.process_time() - start, int(kilobytes) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--kinds", default="jsonl")
    arguments, passed = parser.parse_args(), True
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for kind in arguments.kinds.split(","):
            path, results = Path(folder, f"rows.{kind}"), []
            for count in (arguments.rows, 10 * arguments.rows):
                fresh.submit(write, path, count).result()
                results.append(fresh.submit(measure, path).result())
                print(f"{kind:8}{count:>11,} rows {results[-1][0]:7.2f} s {results[-1][1]:6.0f} MB")
            slower, larger = (large / small for small, large in zip(*results, strict=True))
            print(f"{kind:8}{'ratio':>16} {slower:7.1f} × {larger:6.2f} ×")
            passed &= slower <= 12 and larger <= 1.5
    sys.exit(not passed)


if __name__ == "__main__":
    main()
