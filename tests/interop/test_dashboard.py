"""Prometheus' own engine evaluates the dashboard's queries and the alert rules over a real scrape."""

import json
import re

import httpx
import pytest
import yaml

from tests.interop.programs import ROOT, run

pytestmark = pytest.mark.interop

RULES = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
# For each alert: which series its trouble changes, any new label for them, and their new values.
TROUBLES = {
    "SlotlineDown": ("up", {}, "0x30"),
    "SlotlineRequestsFail": ("slotline_outcomes_total", {'"length"': '"internal"'}, "0+9x30"),
    "SlotlineRefusesRequests": ("slotline_outcomes_total", {'"length"': '"resource_exhausted"'}, "0+9x30"),
    "SlotlineQueueIsSlow": (r'slotline_queue_duration_seconds_bucket.*le="(320|\+Inf)', {}, "0+9999x30"),
    "SlotlinePreemptsRequests": ("slotline_preemptions_total", {}, "0+9999x30"),
    "SlotlineLosesLogLines": ("slotline_log_lost_lines_total", {}, "0+1x30"),
}


@pytest.fixture(scope="module")
def series(_server):
    """Half an hour, in each minute of which the server does again all that it has done so far."""
    _server.generate(prompt="The sky is", max_new_tokens=8, stopping={"ignore_eos": True})
    scrape = httpx.get(f"http://{_server.http}/metrics", trust_env=False).text
    found = {'up{job="j",instance="i"}': "1x30"}
    for name, labels, value in re.findall(r"^(\w+)(?:\{(.*)\})? (\S+)$", scrape, re.MULTILINE):
        grows = name.endswith(("_total", "_bucket", "_sum", "_count"))
        found[f'{name}{{job="j",instance="i",{labels}}}'] = f"{'0+' if grows else ''}{float(value):f}x30"
    return found


def check(tmp_path, series, expectations):
    """Each expression must give one sample, with these labels and the value 1, or none if they are None."""
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [
            {
                "expr": expr,
                "eval_time": "30m",
                "exp_samples": [{"labels": labels, "value": 1}] if labels else [],
            }
            for expr, labels in expectations.items()
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.yaml")


def test_every_query_of_the_dashboard_has_data_and_no_alert_fires(series, tmp_path):
    expectations = {"ALERTS": None}
    for target in (target for panel in DASHBOARD["panels"] for target in panel["targets"]):
        expr = target["expr"].replace("$job", "j").replace("$instance", "i").replace("$__rate_interval", "5m")
        expectations[f"group(({expr}) >= 0)"] = "{}"  # which NaN is not
        for label in re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]):
            expectations[f'group(label_replace({expr}, "has", "yes", "{label}", ".+")) by (has)'] = (
                '{has="yes"}'
            )
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector = re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1]
        expectations[f"group({selector.replace('$job', 'j')})"] = "{}"
    check(tmp_path, series, expectations)


@pytest.mark.parametrize(
    "alert", [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
)
def test_each_alert_fires_for_its_own_trouble(series, tmp_path, alert):
    pattern, renamed, values = TROUBLES[alert]
    troubled = dict(series)
    for name in filter(re.compile(pattern).match, series):
        for old, new in renamed.items():
            name = name.replace(old, new)
        troubled[name] = values
    check(
        tmp_path, troubled, {'group by (alertname) (ALERTS{alertstate="firing"})': f'{{alertname="{alert}"}}'}
    )
