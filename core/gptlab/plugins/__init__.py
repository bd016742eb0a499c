"""Loading plugins, and recording which code a run depends on."""

from gptlab.plugins.importing import import_file
from gptlab.plugins.load import Plugin, as_plugins, load_registry, resolve_all
from gptlab.plugins.provenance import (
    PLUGIN_INPUT,
    code_fingerprints,
    core_origin,
    file_fingerprints,
    library_versions,
    side_effects,
)
from gptlab.plugins.reads import is_users_file
from gptlab.plugins.records import PluginRecord, changed_plugins, plugins_needed, registry_for
