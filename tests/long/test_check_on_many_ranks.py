"""`distgemm check` on a grid of ranks."""

import json

from support.jobs import ROOT, python


def test_eight_ranks_pass_and_a_slow_link_is_named():
    report = json.loads(python(ROOT / "tests" / "support" / "planted_faults.py", "link", ranks=8).stdout)
    assert report["passed"] and report["ranks"] == 8 and len(report["rows"]) >= 27
    assert any("link of rank 2" in each and "and rank 7" in each for each in report["slow"])
