from pathlib import Path

from . import generate_dashboards

for name, text in generate_dashboards().items():
    Path(__file__).with_name(name).write_text(text)
