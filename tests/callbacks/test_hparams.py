from google.protobuf.json_format import MessageToDict
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from tests.running import board, command


def hparams_view(folder):
    """The rows of the view, from the code that TensorBoard's server runs."""
    events = EventMultiplexer().AddRunsFromDirectory(folder).Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(events, folder)))
    request = api_pb2.ListSessionGroupsRequest(slice_size=10, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    return {group.name: MessageToDict(group) for group in groups}


def test_runs_stand_side_by_side_with_their_settings_and_last_figures(llama, rows):
    line = f"fit --model.pretrained {llama} --data.sources chats.jsonl --data.holdout 2 --export.model false"
    assert command(f"{line} --trainer.default_root_dir runs/a --model.optimizer.lr 0.5") == 0
    assert command(f"{line} --trainer.default_root_dir runs/b --model.tuning LoRA --model.tuning.r 2") == 0

    view = hparams_view("runs")

    assert view["runs/a"]["hparams"].items() >= {"optimizer.lr": 0.5, "tuning.name": "Full"}.items()
    assert view["runs/b"]["hparams"].items() >= {"tuning.r": 2, "data": "chats.jsonl"}.items()
    for name, group in view.items():
        figures = {one["name"]["tag"]: one.get("value") for one in group["metricValues"]}
        assert figures["val/loss"] == board(name)["val/loss"][1]
