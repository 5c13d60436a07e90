"""Registers the built-in layouts of rows."""

from tp.extend.data_layout import DataLayout
from tp.extend.hooks import hookimpl


@hookimpl
def tp_data_layouts() -> list[DataLayout]:
    from tp.data.layouts import LAYOUTS

    return LAYOUTS
