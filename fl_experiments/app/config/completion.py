"""Tab completion. Hydra's own script knows only `python FILE`, not `python -m PACKAGE`."""

import shlex
from collections.abc import Sequence
from contextlib import suppress

from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf.errors import OmegaConfBaseException

from fl_experiments.app.config.composer import Composer
from fl_experiments.app.config.overrides import parse, without_swept
from fl_experiments.errors import InputError

INSTALL = r"""_fl_experiments_completion() {
    local line="${COMP_LINE:0:COMP_POINT}" words
    read -ra words <<< "$line"
    COMPREPLY=()
    [[ "${words[1]}" == -m && "${words[2]}" =~ ^fl_experiments(\.preview)?$ ]] || return 0
    read -ra COMPREPLY <<< "$(COMP_LINE="$line" "${words[0]}" -m fl_experiments -sc query=bash 2> /dev/null)"
    if [[ "${line##* }" == *=* && "$COMP_WORDBREAKS" == *=* ]]; then
        COMPREPLY=("${COMPREPLY[@]#*=}")
    fi
}
complete -o nospace -o default -F _fl_experiments_completion python python3"""
UNINSTALL = "complete -r python python3; unset -f _fl_experiments_completion"


def split_line(line: str) -> tuple[list[str], str]:
    """The finished words of a command line that is being typed, and its last word, which may be empty."""
    finished, _, word = line.rpartition(" ")
    with suppress(ValueError):  # a quote is still open
        return shlex.split(finished), word
    return [], word


def candidates(composer: Composer, earlier: Sequence[str], word: str) -> list[str]:
    """The groups, options, keys and values that begin with `word`, given the `earlier` overrides."""
    bare = word.lstrip("+~")
    key, has_value, value = bare.partition("=")
    words = []
    with suppress(InputError, OmegaConfBaseException, AssertionError):  # Hydra asserts that a key's parent is a section
        overrides = without_swept(parse(earlier))
        if has_value and (options := composer.options(key.partition("@")[0], overrides)):
            earlier_options = value[: value.rfind(",") + 1]
            words = [f"{key}={earlier_options}{option}" for option in options]
        else:
            words = [f"{group}=" for group in (*composer.groups(), "hydra/launcher", "hydra/sweeper")]
            words += CompletionPlugin._get_matches(composer.base(overrides), bare)
    prefix = word.removesuffix(bare)
    return sorted({prefix + candidate for candidate in words if candidate.startswith(bare)})
