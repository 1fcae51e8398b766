"""The installed command: nanosft prepare|finetune|sample|score [options]"""

import runpy
import sys
from pathlib import Path

SCRIPTS = {"prepare": "prepare_alpaca", "finetune": "finetune", "sample": "sample", "score": "score"}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command not in SCRIPTS:
        print(f"usage: nanosft {'|'.join(SCRIPTS)} [options]; each command has its own --help")
        sys.exit(0 if command in ("-h", "--help") else 2)
    sys.path.insert(0, str(Path(__file__).parent))  # the scripts import each other by their plain names
    runpy.run_module(SCRIPTS[command], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
