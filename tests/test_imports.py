"""Import cycles. import-linter finds those between siblings, but not those through a package's __init__."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("corral_gateway", "corral_operator", "corral_pool", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["corral_gateway.cli"] >= {"corral_gateway.cli.keys"}
    TopologicalSorter(imports).prepare()  # its CycleError names the modules
