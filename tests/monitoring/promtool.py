"""`promtool test rules`, on the shipped rules."""

import subprocess
import tempfile

import yaml

from . import DEPLOY

RULE_FILES = [DEPLOY / "prometheus/rules.yml", DEPLOY / "prometheus/alerts.yml"]


def load_rules():
    groups = (group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"])
    return [rule for group in groups for rule in group["rules"]]


def run_promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def check_rules(series, at, expected, alerts=()):
    """`series` has one value per minute. `expected` maps each query to its values by labels."""
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": query,
                "eval_time": at,
                "exp_samples": [{"labels": k, "value": v} for k, v in samples.items()],
            }
            for query, samples in expected.items()
        ],
        "alert_rule_test": [{"eval_time": at, **alert} for alert in alerts],
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yml") as file:
        order = ["bpfstat.rules", "bpfstat.alerts"]
        files = list(map(str, RULE_FILES))
        yaml.safe_dump({"rule_files": files, "group_eval_order": order, "tests": [case]}, file)
        run_promtool("test", "rules", file.name)
