"""A scene in other programs' formats. docs/export.md describes each."""
