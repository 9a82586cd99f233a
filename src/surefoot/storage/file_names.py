"""The names of the files in a run directory and in a sweep directory."""

from pathlib import Path

CONFIG_FILE, METRICS_FILE, EPISODES_FILE = "config.toml", "metrics.jsonl", "episodes.csv"
POLICY_FILE, CERTIFICATE_FILE, REPORT_FILE = "policy.safetensors", "certificate.json", "report.html"
CHECKPOINT_DIRECTORY, ARCHIVE_DIRECTORY, TENSORBOARD_DIRECTORY = "checkpoints", "earlier", "tensorboard"
IDENTITY_FILE, MANIFEST_FILE, COMPARISON_FILE = "identity.json", "sweep.json", "comparison.json"
CPI_FILE, TRACES_FILE = "cpi.json", "traces.json"
START_POLICY_FILE, TRAINED_POLICY_FILE = "start_policy.safetensors", "trained_policy.safetensors"


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint files, oldest first. Each is named by its update count."""
    files = (directory / CHECKPOINT_DIRECTORY).glob("*.safetensors")
    return sorted((file for file in files if file.stem.isdecimal()), key=lambda file: int(file.stem))
