"""Whether a model file is the one that its run trained."""

from collections.abc import Mapping
from typing import Any

from hpcsim.engine.arrays import checksum
from hpcsim.engine.files import read_json, write_json
from hpcsim.engine.runs.product import Product
from hpcsim.engine.training.model import Model


def _seal(model: Model) -> dict[str, str]:
    return {"sha256": checksum(model.state, None)}


def seal(product: Product, model: Model) -> None:
    if read_json(path := product.records / "weights.json") != _seal(model):
        write_json(path, _seal(model))


def why_foreign(product: Product, model: Model, provenance: Mapping[str, Any]) -> str | None:
    """None for the run's own. Releases up to format 2 sealed no weights, so then the file's origin decides."""
    sealed = read_json(product.records / "weights.json")
    if sealed == _seal(model):
        return None
    if model.name and model.name != product.records.name:
        return f"it is the model {model.name}"
    if model.origin and (changes := product.changes(model.origin["settings"])):
        return changes[0]
    if sealed:
        return "its weights are not those that were trained here"
    if not model.origin:  # format 1, where a kill could also leave the count one short
        epochs = (read_json(product.records / "progress.json") or {}).get("epochs", 0)
        return None if len(model.train_loss) - epochs in (0, 1) else "it has another number of epochs"
    trained_with = provenance.get("software", {}).get("train", [])
    if "software" in provenance and any(one not in trained_with for one in model.origin["software"]):
        return "it was trained with other software"
    if provenance.get("inputs", {}).get("train", model.origin["inputs"]) != model.origin["inputs"]:
        return "it was trained on other templates"
    return None
