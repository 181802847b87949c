"""The collector starts the exporter as `python -m bpfstat.exporter`."""

from .main import main

main()
