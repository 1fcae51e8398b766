"""The installed command: nanosft prepare|finetune|sample|score|export [options]"""

import runpy
import sys

from nanosft.process import SCRIPTS, put_scripts_on_path


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else None
    if command not in SCRIPTS:
        print(f"usage: nanosft {'|'.join(SCRIPTS)} [options]; each command has its own --help")
        sys.exit(0 if command in ("-h", "--help") else 2)
    put_scripts_on_path()
    runpy.run_module(SCRIPTS[command], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
