"""Every route, once: for the router, the guards and the OpenAPI description."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiohttp.typedefs import Handler

from outrider.protocol.settings import Settings
from outrider.tokenizer.kinds import Kind
from outrider.tokenizer.routes import (
    chat,
    completions,
    control,
    dashboard,
    described,
    experts,
    generate,
    health,
    info,
    messages,
    metrics,
    profiles,
    responses,
    tokens,
)
from outrider.tokenizer.shapes import ShapeFields
from outrider.tokenizer.sharing import SharingFields


@dataclass(frozen=True, slots=True)
class Route:
    methods: str  # With spaces between, as are the paths.
    paths: str
    handler: Handler
    kind: Kind
    summary: str
    body: tuple[type, ...] = ()  # It has the fields of all these.
    replies: tuple[object, ...] = ()  # As JSON, it is one of these.
    query: Mapping[str, str] = field(default_factory=dict)  # JSON types.


def routes(settings: Settings) -> list[Route]:
    return [*_generating(), *_informing(), *_probes(settings), *_operating(), *_administering()]


def _generating() -> list[Route]:
    def route(paths: str, handler: Handler, summary: str, reply: object, *body: type) -> Route:
        fields = *body, ShapeFields, SharingFields
        return Route("POST", paths, handler, Kind.GENERATES, summary, fields, (reply,))

    outputs = described.Generated, list[described.Generated]
    return [
        route(
            "/v1/chat/completions /invocations", chat.create, "OpenAI's chat",
            described.ChatCompletion, chat.ConversationFields, chat.ChatFields,
        ),
        route(
            "/v1/completions", completions.create, "OpenAI's completions",
            described.Completion, completions.CompletionFields,
        ),
        route(
            "/v1/responses", responses.create, "OpenAI's responses, without stored state",
            described.Response, responses.ConversationFields, responses.ResponsesFields,
        ),
        route(
            "/v1/messages", messages.create, "Anthropic's messages",
            described.Message, messages.ConversationFields, messages.MessagesFields,
        ),
        Route(
            "POST PUT", "/generate", generate.create, Kind.GENERATES, "SGLang's own dialect",
            (generate.GenerateFields, SharingFields), outputs,
        ),
    ]  # fmt: skip


def _informing() -> list[Route]:
    kind, stored = Kind.INFORMS, "Always 404: no response is stored"
    return [
        Route("GET", "/v1/models", info.models, kind, "The served model, in a list"),
        Route("GET", "/v1/models/{name:.+}", info.model, kind, "The served model"),
        Route(
            "POST", "/v1/messages/count_tokens", messages.count_tokens, kind,
            "Count a conversation's tokens", (messages.ConversationFields,), (described.Counted,),
        ),
        Route(
            "POST", "/tokenize /v1/tokenize", tokens.tokenize, kind,
            "Tokenize a prompt, or a chat request's messages instead",
            (tokens.TokenizeFields,), (described.Tokenized,),
        ),
        Route(
            "POST", "/detokenize /v1/detokenize", tokens.detokenize, kind,
            "Turn token ids into text", (tokens.DetokenizeFields,), (described.Detokenized,),
        ),
        Route("GET DELETE", "/v1/responses/{id}", responses.stored, kind, stored),
        Route("POST", "/v1/responses/{id}/cancel", responses.stored, kind, stored),
    ]  # fmt: skip


def _probes(settings: Settings) -> list[Route]:
    kind = Kind.PROBE
    return [
        Route("GET", "/health /health_generate /ping", health.health, kind, "200 while it is well"),
        Route("GET", "/live", health.live, kind, "200 while this process answers"),
        Route("GET", "/ready", health.ready, kind, "200 while it should be sent requests"),
        Route("GET", "/metrics", metrics.route(settings), kind, "Prometheus's text"),
    ]


def _operating() -> list[Route]:
    def route(methods: str, paths: str, handler: Handler, summary: str) -> Route:
        return Route(methods, paths, handler, Kind.OPERATES, summary)

    return [
        route("GET", "/server_info /get_server_info", info.server_info, "Settings and state"),
        route("GET", "/model_info /get_model_info", info.model_info, "Paths and architecture"),
        Route(
            "GET", "/v1/loads", info.loads, Kind.OPERATES, "Each DP group's load",
            query={"dp_rank": "integer"},
        ),
        route("GET", "/get_load", info.old_loads, "Each DP group's load, as a list"),
        route("GET", "/expert_load", experts.load, "Each expert's load"),
        route("GET", "/expert_location", experts.location, "Where each expert is"),
        route("GET", dashboard.PATH, dashboard.page, "A page for people"),
        route("GET", f"{dashboard.PATH}/state", dashboard.state, "That page's data; internal"),
        _refused("POST", "/v1/embeddings /encode", Kind.OPERATES, "this server only generates"),
        _refused("GET POST", "/set_trace_level", Kind.OPERATES, "every trace has all its spans"),
    ]  # fmt: skip


def _administering() -> list[Route]:
    kind = Kind.ADMINISTERS
    return [
        Route(
            "GET POST", "/flush_cache /reset_prefix_cache", control.flush_cache, kind,
            "Empty the prefix cache", query={"timeout": "number"},
        ),
        Route(
            "POST", "/abort_request", control.abort_request, Kind.CANCELS,
            "End a request, or with the admin key all of them", (control.AbortFields,),
        ),
        Route(
            "POST", "/pause_generation", control.pause, kind, "Start no steps",
            (control.PauseFields,),
        ),
        Route("POST", "/continue_generation", control.resume, kind, "End a pause"),
        Route("POST", "/dump_flight_recorder", control.dump, kind, "Write a flight recording"),
        Route("GET POST", "/start_profile", profiles.start, kind, "Trace each rank's steps"),
        Route("GET POST", "/stop_profile", profiles.stop, kind, "Write that trace"),
        _refused("POST", "/update_weights_from_disk", kind, "start a server with the new weights"),
    ]  # fmt: skip


def _refused(methods: str, paths: str, kind: Kind, reason: str) -> Route:
    return Route(methods, paths, control.refused(reason), kind, f"Always 400: {reason}")
