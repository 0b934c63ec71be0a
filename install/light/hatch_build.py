"""A Hatch hook that derives the light install's metadata from the root pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class RootProjectMetadataHook(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads((Path(self.root).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
        requirements = {Requirement(line).name: line for line in project["dependencies"]}
        extras = project["optional-dependencies"]
        metadata.update({field: project[field] for field in metadata["dynamic"]})
        metadata["dependencies"] = [
            *(requirements[name] for name in self.config["dependencies"]),
            *(line for extra in self.config["included-extras"] for line in extras[extra]),
        ]
        metadata["optional-dependencies"] = {extra: extras[extra] for extra in self.config["extras"]}
