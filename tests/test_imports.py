from graphlib import TopologicalSorter

import grimp

PACKAGE = "rllib_masked_trading"


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions and for type checkers count. The package's own `__init__` names the
    public ones for editors, and imports none of them."""
    graph = grimp.build_graph(PACKAGE, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports | {PACKAGE: set()}).static_order())  # or names a circle
    assert len(order) == len(graph.modules) > 100
