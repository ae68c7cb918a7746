"""This module shows the table as JSON, for programs."""

import json
from dataclasses import asdict
from typing import Any

from pytest_policyeval.reports.json_values import rate_json

from .grouping import checkpoint_aliases
from .table import Table, TableRow


def table_json(table: Table) -> str:
    """Return the table as the text of a JSON object."""
    content = {
        "by": table.by,
        "notices": [asdict(notice) for notice in table.notices],
        "rows": [_row(table, row) for row in table.rows],
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def _row(table: Table, row: TableRow) -> dict[str, Any]:
    checkpoints = [
        {
            "names": sorted(names),
            "sha256": checkpoint.sha256,
            "weights": checkpoint.weights,
            "files": checkpoint.files,
            "chunk": checkpoint.chunk,
            "load": checkpoint.load,
            "transforms_sha256": checkpoint.transforms_sha256,
            "metadata_sha256": checkpoint.metadata_sha256,
        }
        for checkpoint, names in checkpoint_aliases(row.sides).items()
    ]
    return {
        "key": row.key,
        "checkpoints": checkpoints,
        "folders": list(dict.fromkeys(str(side.folder) for side in row.sides)),
        "tasks": row.tasks,
        "episodes": row.episodes,
        "success": rate_json(row.success),
        "pass_at": {k: row.pass_at.get(k) for k in table.ks},
        "metrics": {name: {**asdict(mean), "better": table.metrics[name]} for name, mean in row.metrics.items()},
        "cost_per_episode": {"dollars": row.dollars, "wall_s": row.wall_s},
    }
