"""keelet's own settings and annotations."""

from .cluster import Json

SETTINGS = "/etc/keelet/config.yaml"


def opting_in(**annotations: str) -> Json:
    """A pod's metadata, from such as `on_config_change="restart"`."""
    return {"annotations": {f"keelet.io/{key.replace('_', '-')}": value for key, value in annotations.items()}}
