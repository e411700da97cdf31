"""A scene in the browser, drawn by viser. docs/view.md describes it."""
