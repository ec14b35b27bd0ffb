import pytest

from paceline.logs import read


@pytest.fixture
def log(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return read_content
