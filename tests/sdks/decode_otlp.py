"""Reads OTLP requests into OpenTelemetry's own messages, and prints their spans by name.

The arguments are the requests' content type, and a file that has one body to a line, in hex.
"""

import base64
import json
import sys
from pathlib import Path

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def with_protobuf_ids(fields):
    """OTLP's JSON differs from protobuf's own only in having ids in hex."""
    for key in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
        fields[key] = base64.b64encode(bytes.fromhex(fields[key])).decode()
    return fields


def decode(content_type, body):
    if content_type == "application/json":
        return ParseDict(json.loads(body, object_hook=with_protobuf_ids), ExportTraceServiceRequest())
    request = ExportTraceServiceRequest.FromString(body)
    size = request.ByteSize()
    request.DiscardUnknownFields()
    assert request.ByteSize() == size, "a field has the wrong number or type"
    return request


def values(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


spans = {}
for line in Path(sys.argv[2]).read_text(encoding="utf-8").splitlines():
    [sent] = decode(sys.argv[1], bytes.fromhex(line)).resource_spans
    [scoped] = sent.scope_spans
    for span in scoped.spans:
        assert span.name not in spans
        assert 0 < span.start_time_unix_nano < span.end_time_unix_nano
        assert (scoped.scope.name, span.kind) == ("skillgate", span.SPAN_KIND_INTERNAL)
        spans[span.name] = {
            "trace": span.trace_id.hex(),
            "id": span.span_id.hex(),
            "parent": span.parent_span_id.hex(),
            "state": span.trace_state,
            "is_error": span.status.code == span.status.STATUS_CODE_ERROR,
            **values(sent.resource.attributes),
            **values(span.attributes),
        }
print(json.dumps(spans))
