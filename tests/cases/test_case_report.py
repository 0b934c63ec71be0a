import json

import numpy as np

from visionkit.pipeline.stored_content import load_report_content
from visionkit.report.paper_tables import build_paper_tables
from visionkit.runs import RunDirectory
from visionkit.tasks import create_task


def test_paper_table_of_stored_evaluation_counts_cases(tmp_path):
    labels = np.arange(2)
    task = create_task("single")
    scores = task.compute_scores(labels, np.eye(2), ["a", "b"], predicted=labels, groups=None).to_dict()
    (tmp_path / "metrics.json").write_text(json.dumps({"test": scores, "per_group": scores, "unit": "case"}))
    lines = ["path,label,predicted,confidence,p_a,p_b", "0.png,a,a,1,1,0", "1.png,b,b,1,0,1"]
    (tmp_path / "predictions.csv").write_text("\n".join(lines))
    _, *rows = build_paper_tables(load_report_content(RunDirectory(tmp_path)))["summary"]
    assert [row[:3] for row in rows] == [["test", "all cases", "2"]]
