"""A catalog that takes over unchanged routes equals one built from nothing."""

from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.inventory.catalog import build_catalog
from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.snapshot import Backend, Endpoint, Route, Server

MODELS = ["a:latest", "b:latest"]
SERVERS = [
    LiveServer(
        Endpoint(name=name), Server(name="s", url="u"), models={name: StoredModel(name, "d", {}, None)}
    )
    for name in MODELS
]


@st.composite
def routes(draw):
    names = draw(st.lists(st.sampled_from([*MODELS, "c:latest"]), unique=True))
    return [
        Route(name=group[0], names=tuple(group), backends=(Backend(model=draw(st.sampled_from(MODELS))),))
        for group in (names[:2], names[2:])
        if group
    ]


def described(catalog):
    return {
        key: (served_model.name, served_model.route, served_model.servers, served_model.model_keys)
        for key, served_model in catalog.items()
    }


@given(routes(), routes())
def test_an_earlier_catalog_changes_nothing_but_the_work(before, after):
    earlier = build_catalog(before, SERVERS)
    catalog = build_catalog(after, SERVERS, earlier)
    assert described(catalog) == described(build_catalog(after, SERVERS))
    assert all(catalog[route.names[0]] is earlier[route.names[0]] for route in after if route in before)
