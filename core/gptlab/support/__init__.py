"""Helpers for the whole package: errors, files, the terminal and keyed random seeds."""

from gptlab.support.console import (
    format_bytes,
    format_count,
    format_duration,
    is_main_process,
    note,
    note_once,
    shell_quote,
    show_progress,
    strip_control_characters,
)
from gptlab.support.errors import (
    FolderInUseError,
    Interrupted,
    did_you_mean,
    short_list,
    unknown_name_error,
)
from gptlab.support.files import (
    ABSENT_IF_NONE,
    as_dicts,
    atomic_write,
    cache_dir,
    file_hash,
    fingerprint,
    from_json,
    lock_folder,
    read_dataclass,
    read_errors,
    read_record,
    safe_file_name,
    to_json,
    write_errors,
    write_record,
)
from gptlab.support.source_code import (
    code_tree,
    has_side_effects,
    holds_only_settings,
    parse_file,
    source_fingerprint,
)
