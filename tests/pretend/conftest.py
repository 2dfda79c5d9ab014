import pytest

from tests.pretend.machine import can_pretend


@pytest.fixture(scope="package", autouse=True)
def cuda_build():
    if not can_pretend():
        pytest.skip("needs the CUDA build of torch: run `make test-pretend`")
