"""What traces and metrics say of their source."""

from importlib.metadata import version

from opentelemetry.sdk.resources import OTELResourceDetector, Resource


def resource(instance: str) -> Resource:
    ours = {
        "service.name": "slotline",
        "service.version": version("slotline"),
        "service.instance.id": instance,
    }
    return Resource.create(ours).merge(OTELResourceDetector().detect())  # The operator's variables win.


def gen_ai_attributes(operation: str, model: str) -> dict[str, str]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "slotline",
        "gen_ai.request.model": model,
    }
