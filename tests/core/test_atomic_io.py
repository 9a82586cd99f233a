"""Atomic file writes."""

from pathlib import Path

from surefoot.core.atomic_io import OutputFile


def test_exclusive_creation_without_hard_links(tmp_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "hardlink_to", raise_permission_error)
    output = OutputFile(tmp_path / "a.txt")
    for text in ("first", "second"):
        with output.open("w") as file:
            file.write(text)
            (tmp_path / "a.txt").write_text("other")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"a.txt": "other", "a-2.txt": "second"}
