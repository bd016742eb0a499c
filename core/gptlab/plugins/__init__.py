"""Loading plugins, and recording which code a run depends on."""

from gptlab.plugins.load import Plugin, as_plugins, import_file, load_registry, resolve_all
from gptlab.plugins.provenance import (
    PluginRecord,
    changed_plugins,
    code_fingerprints,
    core_origin,
    library_versions,
    plugins_needed,
    registry_for,
)
