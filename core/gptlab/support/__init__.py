"""What every layer needs: errors, files, the terminal and keyed randomness."""

from gptlab.support.console import (
    count,
    duration,
    is_leader,
    note,
    printable,
    progress,
    progress_bar,
    quoted,
    size,
)
from gptlab.support.errors import GptlabError, Interrupted, some, suggestion, unknown
from gptlab.support.files import (
    FORMAT_VERSION,
    as_stored,
    cache_dir,
    check_version,
    exclusive,
    file_hash,
    file_name,
    fingerprint,
    read_as,
    read_record,
    reading,
    remove_partials,
    replacing,
    to_json,
    write_record,
    writing,
)
from gptlab.support.seeds import generator_for, seed_for
