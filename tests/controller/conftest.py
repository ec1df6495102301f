import pytest

from tests.controller.tenant import Tenant
from tests.support.jobs import install_crd


@pytest.fixture
def make_tenant(control_plane):
    install_crd(control_plane)
    tenants = []

    def make():
        tenants.append(Tenant(control_plane))
        return tenants[-1]

    yield make
    for tenant in tenants:
        control_plane.delete_namespace(tenant.namespace)


@pytest.fixture
def tenant(make_tenant):
    return make_tenant()
