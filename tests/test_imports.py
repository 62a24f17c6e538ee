"""Rules about imports that `.importlinter` cannot state."""

from graphlib import TopologicalSorter

import grimp


def test_no_import_runs_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("fl_experiments", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # its CycleError names the modules
