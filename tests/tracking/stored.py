"""Reads back what each tracker's client stored in a folder."""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import yaml


@dataclass
class Stored:
    runs: set = field(default_factory=set)  # (project, name, id)
    points: dict = field(default_factory=lambda: defaultdict(list))  # tag: [(step, value)]
    config: dict = field(default_factory=dict)
    texts: list = field(default_factory=list)  # (tag, step, text)
    files: set = field(default_factory=set)
    succeeded: list = field(default_factory=list)


def trackio(folder):
    stored = Stored()
    (path,) = Path(folder).glob("*.db")
    with closing(sqlite3.connect(path)) as database:
        for name, run, step, row in database.execute("SELECT run_name, run_id, step, metrics FROM metrics ORDER BY id"):
            stored.runs.add((path.stem, name, run))
            for tag, value in json.loads(row).items():
                if isinstance(value, dict):
                    stored.texts.append((tag, step, value["_value"]))
                else:
                    stored.points[tag].append((step, value))
        for (config,) in database.execute("SELECT config FROM configs"):
            stored.config |= {key: value for key, value in json.loads(config).items() if not key.startswith("_")}
        for (manifest,) in database.execute("SELECT manifest FROM artifact_versions"):
            stored.files |= {Path(entry["path"]).name for entry in json.loads(manifest)}
    return stored


def wandb(folder):
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb itself has no reader in Python
    from wandb.proto.wandb_internal_pb2 import Record

    stored = Stored()
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb")):
        with WBDataStoreReader() as reader:
            reader.open(path)
            records = [Record.FromString(data) for data in iter(reader.scan, None)]
        for record in records:
            if record.HasField("run"):
                stored.runs.add((record.run.project, record.run.display_name, record.run.run_id))
            for item in [*record.run.config.update, *record.config.update]:
                if item.key and item.key != "_wandb":
                    stored.config[item.key] = json.loads(item.value_json)
            for item in record.history.item:
                tag, *inner = item.nested_key or [item.key]
                step = record.history.step.num
                value = json.loads(item.value_json)
                if inner == ["path"]:
                    stored.texts.append((tag, step, (path.parent / "files" / value).read_text(encoding="utf-8")))
                elif not inner and not tag.startswith("_"):
                    stored.points[tag].append((step, value))
            stored.files |= {Path(entry.path).name for entry in record.artifact.manifest.contents}
            if record.HasField("exit"):
                stored.succeeded.append(record.exit.exit_code == 0)
    return stored


def swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.proto.swanlab.run.v1.run_pb2 import RUN_STATE_FINISHED
    from swanlab.proto.swanlab.save.v1.save_pb2 import SAVE_TYPE_CUSTOM
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    stored = Stored()
    for path in sorted(Path(folder).glob("swanlab/run-*/*.swanlab")):
        reader = DataStoreReader()
        reader.open(path)
        for record in map(Record.FromString, reader):
            match record.WhichOneof(Record.DESCRIPTOR.oneofs[0].name):
                case "start":
                    stored.runs.add((record.start.project, record.start.name, record.start.id))
                case "scalar" if not record.scalar.key.startswith("__"):
                    stored.points[record.scalar.key].append((record.scalar.step, record.scalar.value.number))
                case "media":
                    (file,) = path.parent.rglob(record.media.value.items[0].filename)
                    stored.texts.append((record.media.key, record.media.step, file.read_text(encoding="utf-8")))
                case "save" if record.save.type == SAVE_TYPE_CUSTOM:
                    stored.files.add(Path(record.save.name).name)
                case "finish":
                    stored.succeeded.append(record.finish.state == RUN_STATE_FINISHED)
        reader.close()
        for file in path.parent.glob("files/config.yaml"):
            if not file.is_symlink():
                stored.config |= {key: one["value"] for key, one in (yaml.safe_load(file.read_text()) or {}).items()}
    return stored


READERS = {"trackio": trackio, "wandb": wandb, "swanlab": swanlab}
