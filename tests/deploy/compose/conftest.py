import shutil
from contextlib import contextmanager

import pytest

from tests.deploy.compose.project import UNBOUNDED_ROUNDS, ComposeProject
from tests.requirements import skip_unless


@pytest.fixture(scope="session")
def image():
    """Rebuild the image, so that the tests never use one from an older checkout."""
    project = ComposeProject()
    skip_unless(shutil.which("docker"), "needs Docker")
    skip_unless(project.run_compose("ls", check=False), "needs a running Docker engine, and Compose")
    project.run_compose("build")


@contextmanager
def create_temporary_project():
    project = ComposeProject()
    try:
        yield project
    finally:
        print(project.run_compose("--profile * logs --no-color --tail 40", check=False))
        project.run_compose("--profile * down --volumes --timeout 5")


@pytest.fixture
def project(image):
    with create_temporary_project() as project:
        yield project


@pytest.fixture(scope="module")
def default_cluster(image):
    with create_temporary_project() as project:
        project.environment["CELLFED_SET"] = UNBOUNDED_ROUNDS
        project.run_compose("up -d")
        project.wait_for_round(round=1, member_count=6)
        yield project
