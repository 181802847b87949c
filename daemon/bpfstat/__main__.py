import sys
from contextlib import suppress
from pathlib import Path

from .cli.main import main

# Other bpfstat processes identify this one by its comm, which defaults to the interpreter's.
with suppress(OSError):
    Path("/proc/self/comm").write_text("bpfstat")

sys.exit(main())
