"""A table over many folders, for programs."""

import json
from dataclasses import asdict
from typing import Any

from pytest_policyeval.history.read_report import Identity
from pytest_policyeval.reports.report_json import rate_json

from .table import Table, TableRow


def table_json(table: Table) -> str:
    content = {
        "by": table.by,
        "notices": [asdict(notice) for notice in table.notices],
        "rows": [_row(table, row) for row in table.rows],
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def _row(table: Table, row: TableRow) -> dict[str, Any]:
    names: dict[Identity, set[str]] = {}
    for side in row.sides:
        names.setdefault(side.checkpoint, set()).add(side.checkpoint_name)
    return {
        "key": row.key,
        "checkpoints": [
            {"names": sorted(aliases), "sha256": each.sha256, "weights": each.weights, "files": each.files}
            | {"chunk": each.chunk, "load": each.load}
            for each, aliases in names.items()
        ],
        "folders": list(dict.fromkeys(str(side.folder) for side in row.sides)),
        "tasks": row.tasks,
        "episodes": row.episodes,
        "success": rate_json(row.success),
        "pass_at": {k: row.pass_at.get(k) for k in table.ks},
        "metrics": {name: {**asdict(mean), "better": table.metrics[name]} for name, mean in row.metrics.items()},
        "cost_per_episode": {"dollars": row.dollars, "wall_s": row.wall_s},
    }
