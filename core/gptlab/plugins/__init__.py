"""Loading plugins, and recording which code a run depends on."""

from gptlab.plugins.importing import import_file
from gptlab.plugins.load import Plugin, as_plugins, load_registry, resolve_all
from gptlab.plugins.provenance import (
    KEPT_WEIGHTS_INPUT,
    PLUGIN_INPUT,
    code_fingerprints,
    core_origin,
    file_fingerprints,
    library_versions,
    origin_of,
    side_effects,
)
from gptlab.plugins.reads import files_read_by, is_users_file, source_loaded_by, track_file_reads
from gptlab.plugins.records import PluginRecord, changed_plugins, plugins_needed, registry_for
