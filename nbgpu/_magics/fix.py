"""The cell that `%gpu fix` writes."""

from typing import Any

from nbgpu._explain import Finding


def fixed_cell(shell: Any, finding: Finding) -> str:
    """The cell that builds the loader, edited; or else the fix alone."""
    if finding._edits:
        *others, last = finding._edits
        for raw in reversed(shell.history_manager.input_hist_raw):
            if last.old in raw:
                # What is defined in another cell is defined again here, ahead of its use.
                elsewhere = [edit.new for edit in others if edit.old not in raw]
                cell = str(raw).replace(last.old, "\n\n\n".join([*elsewhere, last.new]), 1)
                for edit in others:
                    cell = cell.replace(edit.old, edit.new, 1) if edit.old in raw else cell
                return cell
    return finding.fix or ""
